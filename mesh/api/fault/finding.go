package fault

// Status is how a check has turned out.
type Status string

// The statuses.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Failed  Status = "failed"
)

// Finding is the outcome of one of `meshctl doctor`'s checks.
type Finding struct {
	Name        string
	Status      Status
	Detail, Fix string
}

// Found is a finding that says good, unless there is an error.
func Found(name, good string, err error) Finding {
	if err != nil {
		return Finding{name, Failed, From(err).Message, From(err).Hint}
	}
	return Finding{Name: name, Status: OK, Detail: good}
}

// Warning returns the finding with a failure as something that can be lived with.
func (f Finding) Warning() Finding {
	if f.Status == Failed {
		f.Status = Warning
	}
	return f
}

// FirstFailure returns that of some findings as an error, or nil.
func FirstFailure(findings []Finding) error {
	for _, f := range findings {
		if f.Status == Failed {
			return &Error{Setup, f.Detail, f.Fix}
		}
	}
	return nil
}
