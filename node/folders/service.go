package folders

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/caller"
)

const askTime = 3 * time.Second

// service is for this node's clients.
type service struct {
	api.UnimplementedFoldersServer
	shelf *shelf
}

func (s service) Add(ctx context.Context, given *api.Folder) (*api.FolderList, error) {
	f := &api.Folder{Name: cmp.Or(given.GetName(), filepath.Base(given.GetPath())), Path: given.GetPath(), Children: given.GetChildren(), Owner: uint32(caller.User(ctx))}
	if !filepath.IsAbs(f.GetPath()) || strings.Contains(f.GetName(), "/") {
		return nil, fault.New(fault.Invalid, "a folder has an absolute path, and a name with no / in it")
	}
	root, err := open(f)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	return &api.FolderList{Items: s.shelf.projects(f)}, s.shelf.change(func(all []*api.Folder) ([]*api.Folder, error) {
		all = slices.DeleteFunc(all, func(other *api.Folder) bool { return other.GetPath() == f.GetPath() })
		if !f.GetChildren() && slices.ContainsFunc(all, func(other *api.Folder) bool { return other.GetName() == f.GetName() }) {
			return nil, fault.New(fault.NameTaken, "another folder here is called %s", f.GetName()).Fix("give this one a --name")
		}
		return append(all, f), nil
	})
}

func (s service) Remove(_ context.Context, given *api.Folder) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.shelf.change(func(all []*api.Folder) ([]*api.Folder, error) {
		var names []string
		for i, f := range all {
			if names = append(names, f.GetName()); f.GetName() == given.GetName() || f.GetPath() == given.GetPath() {
				return slices.Delete(all, i, i+1), nil
			}
		}
		return nil, fault.Unknown(fault.NotFound, "approved folder", given.GetName(), names, "run this on its machine, with the path that was added")
	})
}

func (s service) List(ctx context.Context, _ *emptypb.Empty) (*api.FolderList, error) {
	d, all := s.shelf.dir, &api.FolderList{}
	d.Sync(ctx)
	ctx, cancel := context.WithTimeout(d.Stamp(ctx), askTime)
	defer cancel()
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, node := range d.Roster().GetNodes() {
		if node.GetMember() != d.Self().GetMember() {
			continue
		}
		asking.Go(func() {
			list, err := api.NewShelfClient(d.Links.To(node.GetId())).List(ctx, &emptypb.Empty{})
			mu.Lock()
			defer mu.Unlock()
			if all.Items = append(all.Items, list.GetItems()...); err != nil {
				all.Missing = append(all.Missing, node.GetName())
			}
		})
	}
	asking.Wait()
	slices.Sort(all.Missing)
	slices.SortStableFunc(all.Items, func(a, b *api.Folder) int {
		return cmp.Or(cmp.Compare(a.GetName(), b.GetName()), cmp.Compare(a.GetNodeName(), b.GetNodeName()))
	})
	return all, nil
}

// Read takes NODE/NAME.
func (s service) Read(r *api.FolderRequest, stream grpc.ServerStreamingServer[api.FolderPiece]) error {
	d := s.shelf.dir
	machine, name, _ := strings.Cut(r.GetName(), "/")
	node, err := d.Roster().NodeNamed(machine)
	if err != nil {
		return err
	}
	pieces, err := api.NewShelfClient(d.Links.To(node.GetId())).Read(d.Stamp(stream.Context()), &api.FolderRequest{Name: name, Position: r.GetPosition()})
	if err != nil {
		return err
	}
	return api.Each(pieces, stream.Send)
}
