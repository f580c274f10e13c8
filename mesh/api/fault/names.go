package fault

import (
	"fmt"
	"strings"

	"github.com/xrash/smetrics"
)

const (
	minName = 2
	maxName = 32
)

// CheckName enforces the one rule for the names of workspaces, nodes, members,
// teams and profiles.
func CheckName(what, name string) error {
	if name == Slug(name) && len(name) >= minName {
		return nil
	}
	hint := fmt.Sprintf("use %d to %d of a-z, 0-9 and -, with no - at either end", minName, maxName)
	if slug := Slug(name); len(slug) >= minName {
		hint += fmt.Sprintf(", such as %q", slug)
	}
	return New(Invalid, "%.64q is not a valid %s name", name, what).Fix("%s", hint)
}

// Slug turns text into the nearest name, which may be too short to be valid.
func Slug(text string) string {
	slug := strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= '0' && r <= '9' {
			return r
		}
		return '-'
	}, strings.ToLower(text))
	slug = strings.TrimLeft(slug, "-")
	return strings.TrimRight(slug[:min(len(slug), maxName)], "-")
}

// Unknown reports a name that is not among the known ones. Its hint is the
// nearest of them or, when none is near, the fallback.
func Unknown(code Code, what, name string, known []string, fallback string) *Error {
	err := New(code, "there is no %s %.64q", what, name)
	// Replacing a letter costs as much as dropping one and adding one, so
	// that swapping two is no further than one wrong letter.
	best, bestDistance := "", max(3, len(name)/2+1)
	for _, candidate := range known {
		if len(name) > 2*maxName {
			break
		}
		if d := smetrics.WagnerFischer(strings.ToLower(name), candidate, 1, 1, 2); d < bestDistance {
			best, bestDistance = candidate, d
		}
	}
	if best == "" {
		return err.Fix("%s", fallback)
	}
	return err.Fix("did you mean %q?", best)
}
