package driver

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"strings"

	"github.com/coder/acp-go-sdk"
)

// connect speaks JSON-RPC. Notifications are handled as they are read, in order, since the library gives up on a peer
// that sends them faster than it can queue them. Requests, which may wait for a person, each get a goroutine.
func connect(stdin io.Writer, stdout io.Reader, notified func(method string, params json.RawMessage), asked acp.MethodHandler) *acp.Connection {
	r, w := io.Pipe()
	conn := acp.NewConnection(asked, forgiving{stdin}, r)
	conn.SetLogger(slog.New(slog.DiscardHandler))
	go func() {
		defer w.Close()
		eachLine(stdout, func(line []byte, _ bool) {
			var message struct {
				ID, Params json.RawMessage
				Method     string
			}
			if json.Unmarshal(line, &message) != nil {
				return
			}
			if message.ID == nil {
				notified(message.Method, message.Params)
			} else {
				_, _ = w.Write(append(line, '\n'))
			}
		})
	}()
	return conn
}

// forgiving hides a failed write. An agent that has gone ends its output too, and that is how its end is reported.
type forgiving struct{ stdin io.Writer }

func (f forgiving) Write(data []byte) (int, error) {
	_, _ = f.stdin.Write(data)
	return len(data), nil
}

// request tells the end of the agent from a refusal.
func request[Result, Params any](ctx context.Context, conn *acp.Connection, method string, params Params) (Result, error) {
	result, err := acp.SendRequest[Result](conn, ctx, method, params)
	select {
	case <-conn.Done():
		if err != nil {
			err = ErrEnded
		}
	default:
		if refusal, ok := errors.AsType[*acp.RequestError](err); ok {
			details, _ := json.Marshal(refusal.Data)
			err = errors.New(strings.TrimSuffix(refusal.Message+": "+string(details), ": null"))
		}
	}
	return result, err
}

// decode is for messages whose shape may have changed with the agent's version: what does not fit is left empty.
func decode[T any](data []byte) (value T) {
	_ = json.Unmarshal(data, &value)
	return value
}
