package directory

import "context"

// condition is something that has to stay true of the directory.
type condition struct {
	check func() error
	end   context.CancelCauseFunc
}

// While returns a context that ends, with its error, as soon as check fails. The caller must call leave.
func (d *Directory) While(ctx context.Context, check func() error) (_ context.Context, leave func()) {
	ctx, end := context.WithCancelCause(ctx)
	c := &condition{check, end}
	d.conditions.Store(c, nil)
	// The state may have changed since the caller looked.
	c.apply()
	return ctx, func() {
		end(nil)
		d.conditions.Delete(c)
	}
}

func (c *condition) apply() {
	if err := c.check(); err != nil {
		c.end(err)
	}
}

// Revoke does the watching for While, until ctx ends.
func (d *Directory) Revoke(ctx context.Context) {
	d.Until(ctx, func() bool {
		for c := range d.conditions.Range {
			c.(*condition).apply()
		}
		return false
	})
}
