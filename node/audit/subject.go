package audit

import (
	"path"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	// Peek is how much of a request Subject needs.
	Peek       = 8 << 10
	maxSubject = 256
)

// Action is a method's name in the log.
func Action(m *api.Method) string {
	return strings.ToLower(strings.ReplaceAll(strings.TrimPrefix(m.Name, "/meshd.v1."), "/", "."))
}

// Subject picks what the API marks as fit to keep from the start of an encoded request.
func Subject(message protoreflect.MessageDescriptor, data []byte) string {
	var parts []string
	for last := protowire.Number(0); len(data) > 0; {
		number, kind, n := protowire.ConsumeTag(data)
		if n < 0 {
			break
		}
		data = data[n:]
		if kind != protowire.BytesType {
			if n = protowire.ConsumeFieldValue(number, kind, data); n < 0 {
				break
			}
			data = data[n:]
			continue
		}
		size, n := protowire.ConsumeVarint(data)
		if n < 0 {
			break
		}
		value := data[n:][:min(size, uint64(len(data)-n))]
		data = data[n+len(value):]
		// Of a list, such as argv, only the first.
		if field := message.Fields().ByNumber(number); field != nil && number != last {
			parts = append(parts, keep(field, value))
		}
		last = number
	}
	subject := strings.Join(strings.Fields(strings.Join(parts, " ")), " ")
	return strings.ToValidUTF8(subject[:min(len(subject), maxSubject)], "")
}

func keep(field protoreflect.FieldDescriptor, value []byte) string {
	switch proto.GetExtension(field.Options(), api.E_Subject).(api.Subject) {
	case api.Subject_SUBJECT_VALUE:
		return string(value)
	case api.Subject_SUBJECT_NESTED:
		return Subject(field.Message(), value)
	case api.Subject_SUBJECT_PROGRAM:
		// A command that starts with an assignment is not named at all: where a quoted value ends is the shell's to say.
		words := strings.Fields(string(value))
		if len(words) > 0 && !strings.ContainsAny(words[0], "=<>'\"$") {
			return path.Base(words[0])
		}
	case api.Subject_SUBJECT_UNSPECIFIED:
	}
	return ""
}
