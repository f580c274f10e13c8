package api

import (
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// Method is an API method and its rule.
type Method struct {
	*Rule
	// Name is as gRPC writes it: /meshd.v1.Service/Method.
	Name string
	// Unary methods take one message and answer with one.
	Unary bool
	// Input describes the request.
	Input protoreflect.MessageDescriptor
}

var methods sync.Map

// Lookup finds a method by its gRPC name. One with no rule is not found.
func Lookup(name string) (*Method, bool) {
	if m, ok := methods.Load(name); ok {
		return m.(*Method), true
	}
	service, method, _ := strings.Cut(strings.TrimPrefix(name, "/"), "/")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service + "." + method))
	desc, ok := found.(protoreflect.MethodDescriptor)
	if !ok || name != "/"+string(desc.Parent().FullName())+"/"+string(desc.Name()) {
		return nil, false
	}
	rule, _ := proto.GetExtension(desc.Options(), E_Rule).(*Rule)
	if rule.GetRoute() == Route_ROUTE_UNSPECIFIED || rule.GetAccess() == Access_ACCESS_UNSPECIFIED {
		return nil, false
	}
	m := &Method{Rule: rule, Name: name, Input: desc.Input(), Unary: !desc.IsStreamingClient() && !desc.IsStreamingServer()}
	methods.Store(name, m)
	return m, true
}
