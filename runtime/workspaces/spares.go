//go:build linux

package workspaces

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/beat"
)

const (
	spareCount = 2
	// refillPause keeps the start of the next spare out of the way of the first commands in the last one.
	refillPause = 150 * time.Millisecond
	checkPause  = 10 * time.Second
)

// spare is a started container of the base image that nobody has used.
type spare struct {
	boot   *boot
	digest string
}

type spares struct {
	wanted chan struct{}
	mu     sync.Mutex
	ready  []*spare
	// generation counts the changes of the base image.
	generation int
}

func (s *spares) want() {
	select {
	case s.wanted <- struct{}{}:
	default:
	}
}

// KeepSpares keeps a few containers started, with the given limits, once the host has a base image.
func (m *Manager) KeepSpares(limits func() *api.Limits) {
	m.background.Go(func() {
		if m.Images.HasBaseSource() {
			warn("load the base image", m.Images.Ensure(m.ctx, api.BaseImage, nil, func(string) {}))
		}
		for {
			warn("start a spare workspace", m.fillSpares(limits()))
			select {
			case <-m.spares.wanted:
				time.Sleep(refillPause)
			case <-beat.Next(checkPause):
			case <-m.ctx.Done():
				return
			}
		}
	})
}

func (m *Manager) fillSpares(limits *api.Limits) error {
	m.spares.mu.Lock()
	died := slices.ContainsFunc(m.spares.ready, func(s *spare) bool { return !s.boot.Alive() })
	m.spares.mu.Unlock()
	if died {
		warn("remove a spare", m.dropSpares(m.ctx))
	}
	for m.ctx.Err() == nil {
		m.spares.mu.Lock()
		have, generation := len(m.spares.ready), m.spares.generation
		m.spares.mu.Unlock()
		if have >= spareCount || m.Images.Digest(m.ctx, api.BaseImage) == "" {
			return nil
		}
		// Finishing takes less time than unwinding would.
		ctx := context.WithoutCancel(m.ctx)
		s, err := m.startSpare(ctx, limits)
		if err != nil {
			return err
		}
		m.spares.mu.Lock()
		current := generation == m.spares.generation
		if current {
			m.spares.ready = append(m.spares.ready, s)
		}
		m.spares.mu.Unlock()
		if !current {
			warn("remove a spare", m.removeSpare(ctx, s))
		}
	}
	return nil
}

func (m *Manager) startSpare(ctx context.Context, limits *api.Limits) (_ *spare, err error) {
	s, disk := &spare{}, api.NewID("disk")
	if s.digest, err = m.prepareDisk(ctx, disk, api.BaseImage); err == nil {
		s.boot, err = m.run(ctx, disk, limits)
	}
	if err != nil {
		return nil, errors.Join(err, m.removeDisk(ctx, disk))
	}
	if err := m.trust(ctx, s.boot); err != nil {
		return nil, errors.Join(err, m.removeSpare(ctx, s))
	}
	return s, nil
}

func (m *Manager) takeSpare(image string) *spare {
	if image != api.BaseImage {
		return nil
	}
	defer m.spares.want()
	m.spares.mu.Lock()
	defer m.spares.mu.Unlock()
	if len(m.spares.ready) == 0 {
		return nil
	}
	s := m.spares.ready[0]
	m.spares.ready = m.spares.ready[1:]
	return s
}

func (m *Manager) removeSpare(ctx context.Context, s *spare) error {
	s.boot.detach()
	if err := s.boot.Remove(ctx); err != nil {
		return err
	}
	return m.removeDisk(ctx, s.boot.Disk())
}

func (m *Manager) dropSpares(ctx context.Context) error {
	m.spares.mu.Lock()
	stale := m.spares.ready
	m.spares.ready = nil
	m.spares.generation++
	m.spares.mu.Unlock()
	var errs []error
	for _, s := range stale {
		errs = append(errs, m.removeSpare(ctx, s))
	}
	return errors.Join(errs...)
}

// BaseChanged replaces the spares, after the base image was imported or removed.
func (m *Manager) BaseChanged(ctx context.Context) error {
	defer m.spares.want()
	return m.dropSpares(ctx)
}
