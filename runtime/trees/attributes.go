//go:build linux

package trees

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	opaqueAttribute = "trusted.overlay.opaque"
	capability      = "security.capability"
	// A capability of version 2 is 20 bytes. Version 3 adds the id of the root user that it is good under.
	capabilitySize    = 20
	aclUser, aclGroup = 2, 8
)

// translate turns an attribute's ids into the host's, or back. It returns nil for
// one that is not a workspace's to have, such as the overlay's own.
func translate(name string, value []byte, toHost bool) []byte {
	switch value = append([]byte{}, value...); {
	case strings.HasPrefix(name, "user."):
		return value
	case name == capability && len(value) >= capabilitySize:
		if value = value[:capabilitySize]; toHost {
			value[3] = 3
			return binary.LittleEndian.AppendUint32(value, layout.FirstID)
		}
		value[3] = 2
		return value
	case name == "system.posix_acl_access", name == "system.posix_acl_default":
		// A header of 4 bytes, then entries of a tag, permissions and an id.
		for entry := range slices.Chunk(value[min(4, len(value)):], 8) {
			if len(entry) == 8 && (entry[0] == aclUser || entry[0] == aclGroup) {
				id := binary.LittleEndian.Uint32(entry[4:]) % layout.IDCount
				if toHost {
					id += layout.FirstID
				}
				binary.LittleEndian.PutUint32(entry[4:], id)
			}
		}
		return value
	}
	return nil
}

func attributeNames(fd int) ([]string, error) {
	size, err := unix.Flistxattr(fd, nil)
	if size <= 0 {
		return nil, err
	}
	list := make([]byte, 64<<10)
	size, err = unix.Flistxattr(fd, list)
	return strings.FieldsFunc(string(list[:max(size, 0)]), func(r rune) bool { return r == 0 }), err
}

func readAttributes(fd int, e *api.TreeEntry) error {
	names, err := attributeNames(fd)
	slices.Sort(names)
	for _, name := range names {
		if strings.HasPrefix(name, "trusted.") && name != opaqueAttribute {
			continue
		}
		value := make([]byte, 64<<10)
		size, err := unix.Fgetxattr(fd, name, value)
		if errors.Is(err, unix.ENODATA) {
			continue
		} else if err != nil {
			return err
		}
		if kept := translate(name, value[:size], false); kept != nil {
			e.Attributes = append(e.Attributes, &api.TreeEntry_Attribute{Name: []byte(name), Value: kept})
		}
		e.Opaque = e.GetOpaque() || name == opaqueAttribute && bytes.Equal(value[:size], []byte("y"))
	}
	return err
}

// writeAttributes also removes those that the file has inherited or had before.
func writeAttributes(fd int, e *api.TreeEntry) error {
	names, err := attributeNames(fd)
	for _, name := range names {
		if name == opaqueAttribute || name == capability || translate(name, nil, false) != nil {
			err = errors.Join(err, unix.Fremovexattr(fd, name))
		}
	}
	for _, a := range e.GetAttributes() {
		if value := translate(string(a.GetName()), a.GetValue(), true); value != nil {
			err = errors.Join(err, unix.Fsetxattr(fd, string(a.GetName()), value, 0))
		}
	}
	if e.GetOpaque() && e.GetKind() == api.TreeEntry_KIND_DIRECTORY {
		err = errors.Join(err, unix.Fsetxattr(fd, opaqueAttribute, []byte("y"), 0))
	}
	return err
}
