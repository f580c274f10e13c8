// Package fault is the one error type that users see: a stable code, the
// cause, and the fix. It survives any number of gRPC hops.
package fault

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/meshd-project/meshd/mesh/api"
)

// Error is a failure as users see it.
type Error struct {
	Code Code
	// Message is the cause and Hint the fix, each a clause with no full stop.
	Message string
	Hint    string
}

// New formats an error's message.
func New(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Fix returns the error with a hint.
func (e *Error) Fix(format string, args ...any) *Error {
	return &Error{Code: e.Code, Message: e.Message, Hint: fmt.Sprintf(format, args...)}
}

// Error joins cause and fix into one sentence.
func (e *Error) Error() string {
	if e.Hint == "" {
		return e.Message
	}
	return e.Message + "; " + e.Hint
}

// Meaning explains the code. One from a newer version counts as internal.
func (e *Error) Meaning() Meaning {
	if m, ok := Meanings[e.Code]; ok {
		return m
	}
	return Meanings[Internal]
}

// GRPCStatus puts the error on the wire.
func (e *Error) GRPCStatus() *status.Status {
	// Messages quote file names, which need not be UTF-8 as protobuf strings must.
	failure := &api.Failure{
		Code:    string(e.Code),
		Message: strings.ToValidUTF8(e.Message, "\uFFFD"),
		Hint:    strings.ToValidUTF8(e.Hint, "\uFFFD"),
	}
	s, _ := status.New(codes.Aborted, failure.GetMessage()).WithDetails(failure)
	return s
}

// Is reports whether err has one of the codes.
func Is(err error, codes ...Code) bool {
	if err == nil {
		return false
	}
	got := From(err).Code
	for _, code := range codes {
		if got == code {
			return true
		}
	}
	return false
}

// Wrap is From for a return value: it keeps nil.
func Wrap(err error) error {
	if err == nil {
		return nil
	}
	return From(err)
}

// From classifies any error that is not nil.
func From(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	if s, ok := status.FromError(err); ok {
		return fromStatus(s)
	}
	_, isPath := errors.AsType[*fs.PathError](err)
	_, isLink := errors.AsType[*os.LinkError](err)
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return fromStatus(status.FromContextError(err))
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT), errors.Is(err, syscall.EFBIG):
		return New(DiskFull, "%v", err).Fix("delete files, or free a workspace's disk with `meshctl env delete --purge`")
	case errors.Is(err, fs.ErrNotExist):
		return New(FileNotFound, "%v", err).Fix("check the path")
	case errors.Is(err, fs.ErrPermission):
		return New(NotAllowed, "%v", err)
	case isPath, isLink:
		return New(IO, "%v", err)
	}
	return New(Internal, "%v", err)
}

func fromStatus(s *status.Status) *Error {
	for _, detail := range s.Details() {
		if f, ok := detail.(*api.Failure); ok {
			return &Error{Code: Code(f.GetCode()), Message: f.GetMessage(), Hint: f.GetHint()}
		}
	}
	switch s.Code() {
	case codes.Unavailable:
		return New(Disconnected, "the connection broke during the call").Fix("check `meshctl status` and try again")
	case codes.DeadlineExceeded:
		return New(Timeout, "the call did not finish in time").Fix("check `meshctl status` and try again")
	case codes.Canceled:
		return New(Cancelled, "the call was cancelled")
	case codes.ResourceExhausted:
		return New(TooLarge, "a message is over the limit of %d MiB", api.MaxMessage>>20).Fix("copy large data as a file")
	case codes.Unimplemented:
		return New(Unsupported, "%s", s.Message()).Fix("upgrade meshd on the older machine, then cold-reset the workspace")
	default:
		return New(Internal, "%s", s.Message())
	}
}
