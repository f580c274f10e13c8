package app

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode"

	"github.com/itchyny/gojq"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// The exit codes, besides 0.
const (
	exitFailure    = 1
	exitUsage      = 2
	exitNotAllowed = 4
	exitRemote     = 255
	// ExitBrokenPipe is what a shell reports of a program that SIGPIPE has ended.
	ExitBrokenPipe = 141
)

// Result is what a command has to show.
type Result struct {
	// Data is a struct, which is the Data of the JSON output.
	Data any
	// Text is the same for people. Whatever is in it from elsewhere has been through Clean.
	Text string
}

// Say returns a result with one line of text.
func Say(data any, format string, args ...any) Result {
	return Result{data, Clean(fmt.Sprintf(format, args...)) + "\n"}
}

// Clean spells out control characters, so that text from a workspace or
// another member cannot move the cursor, start a line or reorder what is around it.
func Clean(text string) string {
	var clean strings.Builder
	for _, r := range text {
		if unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) {
			clean.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			clean.WriteRune(r)
		}
	}
	return clean.String()
}

// Exit is a failure with an exit code of its own.
type Exit struct {
	*fault.Error
	Code int
	// Quiet means that text output has said enough.
	Quiet bool
}

type exitError struct{ Exit }

func (e exitError) Error() string { return e.Exit.Error.Error() }
func (e exitError) Unwrap() error { return e.Exit.Error }

// Err returns the failure as an error.
func (e Exit) Err() error { return exitError{e} }

// Output is where a command's results go.
type Output struct {
	Stdout, Stderr io.Writer

	program, command string
	format           string
	filter           *gojq.Code
	began            time.Time

	mu       sync.Mutex
	warnings []string
	// progress is the last line of it shown.
	progress string
}

// The formats.
const (
	Text   = "text"
	JSON   = "json"
	NDJSON = "ndjson"
)

// Format is the one that was asked for.
func (o *Output) Format() string { return o.format }

// StreamJSON turns JSON output into events. Text is a stream already.
func (o *Output) StreamJSON() {
	if o.format == JSON {
		o.format = NDJSON
	}
}

func (o *Output) configure(format, filter string) error {
	switch o.format = Text; {
	case format == JSON, format == NDJSON:
		o.format = format
	case format != "" && format != Text:
		return fault.Unknown(fault.Usage, "output format", format, []string{Text, JSON, NDJSON}, "use text, json or ndjson")
	case filter != "":
		o.format = JSON
	}
	if filter == "" {
		return nil
	}
	query, err := gojq.Parse(filter)
	if err == nil {
		o.filter, err = gojq.Compile(query)
	}
	if err != nil {
		return fault.New(fault.Usage, "--jq is not a valid filter: %v", err).Fix("try --jq .Data")
	}
	return nil
}

// Warn adds a warning: on stderr for people, and in the JSON for scripts.
func (o *Output) Warn(format string, args ...any) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.warnings = append(o.warnings, fmt.Sprintf(format, args...))
	if o.format == Text {
		fmt.Fprintf(o.Stderr, "%s: %s\n", o.program, Clean(o.warnings[len(o.warnings)-1]))
	}
}

// Progress tells a person how a long step is going, on stderr in every format.
func (o *Output) Progress(line string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if line != "" && line != o.progress {
		o.progress = line
		fmt.Fprintln(o.Stderr, Clean(line))
	}
}

// Failure is an error in JSON.
type Failure struct {
	Code          fault.Code
	Kind          fault.Kind
	Message, Hint string
	Retryable     bool
}

type meta struct{ DurationMs int64 }

type envelope struct {
	SchemaVersion, Command string
	// Type is for events only.
	Type     string `json:",omitempty"`
	Status   string `json:",omitempty"`
	Data     any
	Failure  *Failure
	Warnings []string
	Meta     meta
}

// Started says that a command which goes on until it is stopped is now serving.
func (o *Output) Started(r Result) error {
	if o.StreamJSON(); o.format != Text {
		return o.Event("started", r.Data)
	}
	_, err := io.WriteString(o.Stdout, r.Text)
	return err
}

// Event prints one line of ndjson output.
func (o *Output) Event(kind string, data any) error {
	return o.print(envelope{SchemaVersion: "meshctl.events.v1", Type: kind, Data: data})
}

func (o *Output) print(e envelope) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	e.Command, e.Meta.DurationMs, e.Warnings = o.command, time.Since(o.began).Milliseconds(), []string{}
	if e.Status != "" {
		e.Warnings = append(e.Warnings, o.warnings...)
	}
	if o.filter == nil {
		return encode(o.Stdout, e)
	}
	var encoded bytes.Buffer
	var value any
	if err := errors.Join(encode(&encoded, e), json.Unmarshal(encoded.Bytes(), &value)); err != nil {
		return err
	}
	for results := o.filter.Run(value); ; {
		result, ok := results.Next()
		var err error
		switch result := result.(type) {
		case error:
			err = fault.New(fault.Usage, "--jq failed: %v", result).Fix("look at the output with -o json")
		case string:
			_, err = fmt.Fprintln(o.Stdout, result)
		default:
			if ok {
				err = encode(o.Stdout, result)
			}
		}
		if !ok || err != nil {
			return err
		}
	}
}

func encode(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// finish prints a command's outcome, and returns the exit code.
func (o *Output) finish(result Result, err error) int {
	e := envelope{SchemaVersion: "meshctl.v1", Status: "succeeded", Data: result.Data}
	exit := Exit{}
	if own, ok := errors.AsType[exitError](err); ok {
		exit = own.Exit
	} else if err != nil {
		exit.Error, result, e.Data = fault.From(err), Result{}, nil
		codes := map[fault.Kind]int{fault.KindUsage: exitUsage, fault.KindNotAllowed: exitNotAllowed, fault.KindRemote: exitRemote}
		exit.Code = max(exitFailure, codes[exit.Meaning().Kind])
	}
	if f := exit.Error; f != nil {
		e.Status, e.Failure = "failed", &Failure{f.Code, f.Meaning().Kind, f.Message, f.Hint, f.Meaning().Retryable}
	}
	if o.format == NDJSON {
		e.SchemaVersion, e.Type = "meshctl.events.v1", "completed"
		if err != nil {
			e.Type = "failed"
		}
	}
	var printErr error
	if o.format != Text {
		printErr = o.print(e)
	} else if result.Text != "" {
		_, printErr = io.WriteString(o.Stdout, result.Text)
	}
	// A filter may well drop the failure, so it goes to stderr too.
	if err != nil && !exit.Quiet && (o.format == Text || o.filter != nil) {
		fmt.Fprintf(o.Stderr, "%s: %s\n", o.program, Clean(exit.Error.Error()))
	}
	if errors.Is(printErr, syscall.EPIPE) {
		return ExitBrokenPipe
	} else if printErr != nil && err == nil {
		o.format, o.filter = Text, nil
		return o.finish(Result{}, printErr)
	}
	return exit.Code
}

// RemoteFailed is the failure of code that ran.
func RemoteFailed(format string, args ...any) Exit {
	return Exit{Error: fault.New(fault.RemoteFailed, format, args...), Code: exitRemote}
}
