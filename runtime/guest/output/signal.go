package output

// Signal wakes those who wait for a change. Its user guards it with a mutex.
type Signal struct{ waiting chan struct{} }

// Next returns a channel that closes at the next Raise.
func (s *Signal) Next() <-chan struct{} {
	if s.waiting == nil {
		s.waiting = make(chan struct{})
	}
	return s.waiting
}

// Raise wakes everyone who waits.
func (s *Signal) Raise() {
	if s.waiting != nil {
		close(s.waiting)
		s.waiting = nil
	}
}
