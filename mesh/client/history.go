package client

import (
	"context"
	"io"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
)

func report(lines grpc.ServerStreamingClient[api.Progress], progress func(string)) error {
	return api.Each(lines, func(p *api.Progress) error {
		if p.GetLine() != "" {
			progress(p.GetLine())
		}
		return nil
	})
}

// Move takes the workspace to another host, and returns once it runs there. Without yes, it refuses to end processes.
func (w *Workspace) Move(ctx context.Context, node string, yes bool, progress func(string)) (*api.EnvStatus, error) {
	before, err := w.Envs.Get(ctx, Empty)
	if err != nil {
		return nil, err
	}
	lines, err := w.History.Move(ctx, &api.Relocation{Node: node, Yes: yes})
	if err == nil {
		err = report(lines, progress)
	}
	switch {
	case err != nil:
		return nil, err
	case before.GetState() == api.EnvState_ENV_STATE_STOPPED:
		return w.Envs.Get(ctx, Empty)
	}
	return w.Lifecycle.Wake(ctx, Empty)
}

// Export writes a checkpoint or, with no name, the present as an image archive.
func (w *Workspace) Export(ctx context.Context, checkpoint string, to io.Writer) error {
	blobs, err := w.History.Export(ctx, &api.CheckpointName{Name: checkpoint})
	if err != nil {
		return err
	}
	return writeBlobs(blobs, to)
}

func writeBlobs(blobs grpc.ServerStreamingClient[api.Blob], to io.Writer) error {
	return api.Each(blobs, func(b *api.Blob) error {
		_, err := to.Write(b.GetData())
		return err
	})
}

// Drain moves every workspace off a host, which then gets no new ones unless it is named.
func (c *Client) Drain(ctx context.Context, node string, yes bool, progress func(string)) error {
	lines, err := api.NewDrainingClient(c.conn).Drain(api.HeaderNode.Set(ctx, node), &api.Consent{Yes: yes})
	if err != nil {
		return err
	}
	return report(lines, progress)
}
