package ctl

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/term"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const chatHelp = `Enter sends. End a line with \ to add another. While the agent works, what you send is a note to it.
/attach FILE gives it a local file with the next prompt, /usage counts tokens, and /exit or Ctrl-D leaves it running. Ctrl-C ends its turn.`

// console is a terminal with a line editor at the bottom, and a stream of text above that.
type console struct {
	*term.Terminal
	mu sync.Mutex
	// partial is text that has yet to end its line. It is shown before the prompt.
	partial, prompt string
}

// Write takes the transcript's text.
func (c *console) Write(data []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	columns, rows := windowSize()
	_ = c.SetSize(int(columns), int(rows))
	text := c.partial + string(data)
	done := strings.LastIndexByte(text, '\n') + 1
	// A long line is broken at a space, to leave room for the prompt.
	if last := text[done:]; len(last) > int(columns)*3/4 && strings.Contains(last, " ") {
		done += strings.LastIndexByte(last, ' ') + 1
		text = text[:done-1] + "\n" + text[done:]
	}
	c.partial = strings.ReplaceAll(text[done:], "\t", "    ")
	c.SetPrompt(c.partial + when(c.partial != "", " ") + c.prompt)
	_, err := c.Terminal.Write([]byte(text[:done]))
	return len(data), err
}

func (c *console) ask(prompt string) {
	c.mu.Lock()
	c.prompt = prompt
	c.mu.Unlock()
	_, _ = c.Write(nil)
}

// keys takes Ctrl-C out of the input, which the line editor would take for the end of it.
type keys struct{ interrupts chan<- struct{} }

func (k keys) Read(buffer []byte) (int, error) {
	const ctrlC, ctrlU = 3, 21
	n, err := os.Stdin.Read(buffer)
	if i := bytes.IndexByte(buffer[:n], ctrlC); i >= 0 {
		buffer[i] = ctrlU
		k.interrupts <- struct{}{}
	}
	return n, err
}

// read sends each message, of one line or several, until the input ends.
func (c *console) read(messages chan<- string) {
	defer close(messages)
	for message := ""; ; {
		line, err := c.ReadLine()
		line, more := strings.CutSuffix(line, `\`)
		if message += line; errors.Is(err, term.ErrPasteIndicator) || more {
			message += "\n"
		} else if err != nil {
			return
		} else {
			messages <- strings.TrimSpace(message)
			message = ""
		}
	}
}

// conversation is a chat's state. All of it belongs to one goroutine.
type conversation struct {
	*call
	console *console
	out     *transcript
	next    *api.RunRequest
	// run is the one under way, or nil.
	run *api.Run
	// late has the notes that came as it was ending, which are the next prompt.
	late  []string
	usage *api.Usage
	pages chan *api.RunPage
	lost  chan error
}

func chat(c *call) (result, error) {
	if !app.IsTerminal(os.Stdin) || c.Format() != app.Text {
		return result{}, fault.New(fault.Usage, "chat needs a terminal").Fix("in a script, use `meshctl agent run`")
	}
	request, err := c.runRequest()
	if err != nil {
		return result{}, err
	}
	cooked, err := term.MakeRaw(int(os.Stdin.Fd()))
	if err != nil {
		return result{}, err
	}
	defer func() { _ = term.Restore(int(os.Stdin.Fd()), cooked) }()
	interrupts, messages := make(chan struct{}, 16), make(chan string)
	// The editor redraws a prompt only if one is showing, so it is never empty.
	screen := &console{prompt: "> ", Terminal: term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{keys{interrupts}, c.Stdout}, "")}
	screen.SetBracketedPasteMode(true)
	defer screen.SetBracketedPasteMode(false)
	v := &conversation{call: c, console: screen, out: &transcript{out: screen}, next: request, pages: make(chan *api.RunPage), lost: make(chan error, 1)}
	v.out.line(app.Dim, "", chatHelp)
	go screen.read(messages)
	ctx, stop := c.interruptible()
	defer stop()
	v.rejoin(ctx)
	v.converse(ctx, messages, interrupts)
	if screen.ask(""); request.GetConversation() == "" {
		return result{}, nil
	}
	v.out.line(app.Dim, "", when(v.run != nil, "It goes on working. ")+"`meshctl agent chat --resume "+request.GetConversation()+"` comes back to this.")
	return result{}, nil
}

// rejoin shows the last run of a conversation that goes on, and follows it if it has not ended.
func (v *conversation) rejoin(ctx context.Context) {
	if id := v.next.GetConversation(); id != "" {
		list, _ := v.client.Runs(ctx, &api.RunFilter{Env: api.EnvOf(id), Limit: 1000}, "")
		runs := slices.DeleteFunc(list.GetItems(), func(r *api.Run) bool { return r.GetConversation() != id })
		for _, r := range runs[min(1, len(runs)):] {
			v.usage = v.usage.Add(r.GetUsage())
		}
		if len(runs) > 0 {
			v.out.line(app.Bold, "> ", runs[0].GetRequest().GetPrompt())
			v.follow(ctx, runs[0])
		}
	}
}

func (v *conversation) follow(ctx context.Context, run *api.Run) {
	v.run, v.next.Conversation = run, run.GetConversation()
	go func() {
		_, err := v.client.FollowRun(ctx, run.GetId(), 0, true, func(page *api.RunPage) error {
			v.pages <- page
			return nil
		})
		if err != nil {
			v.lost <- err
		}
	}()
}

func (v *conversation) prompt() string {
	switch q := v.run.GetQuestion(); {
	case q.GetApproval():
		return "allow? y, n, or why not: "
	case q != nil:
		var options []string
		for i, option := range q.GetOptions() {
			options = append(options, strconv.Itoa(i+1)+" "+app.Clean(option))
		}
		return cmp.Or(strings.Join(options, ", "), "answer") + ": "
	case v.run != nil:
		return "… "
	}
	return "> "
}

func (v *conversation) converse(ctx context.Context, messages <-chan string, interrupts <-chan struct{}) {
	for {
		var err error
		v.console.ask(v.prompt())
		select {
		case message, open := <-messages:
			if !open || message == "/exit" {
				return
			}
			err = v.say(ctx, message)
		case <-interrupts:
			if v.run != nil {
				_, err = v.ofRun(v.run.GetId()).Agents.Cancel(ctx, &api.RunReply{Run: v.run.GetId()})
			}
		case page := <-v.pages:
			v.run = page.GetRun()
			for _, e := range page.GetEvents() {
				if e.GetKind() != api.RunEvent_KIND_REPLY {
					v.out.event(e)
				}
			}
			if v.run.Ended() && !page.GetMore() {
				v.out.ending(v.run)
				v.usage, v.run = v.usage.Add(v.run.GetUsage()), nil
				err, v.late = v.say(ctx, strings.Join(v.late, "\n")), nil
			}
		case err = <-v.lost:
			v.run = nil
		case <-ctx.Done():
			return
		}
		if err != nil {
			v.out.line(app.Red, "", fault.From(err).Error())
		}
	}
}

func (v *conversation) say(ctx context.Context, message string) error {
	switch word, rest, _ := strings.Cut(message, " "); {
	case message == "":
	case word == "/help":
		v.out.line(app.Dim, "", chatHelp)
	case word == "/usage":
		v.out.line(app.Dim, "", v.usage.Add(v.run.GetUsage()).Words())
	case word == "/attach":
		return attach(v.next, strings.Trim(rest, ` '"`))
	case v.run != nil:
		_, err := v.ofRun(v.run.GetId()).Agents.Reply(ctx, replyTo(v.run, message))
		if !fault.Is(err, fault.Conflict) || v.run.GetQuestion() != nil {
			return err
		}
		v.late = append(v.late, message)
	default:
		v.next.Prompt = message
		run, err := v.inside().StartRun(ctx, v.next)
		if err != nil {
			return err
		}
		v.next.Attachments = nil
		v.follow(ctx, run)
	}
	return nil
}

func replyTo(run *api.Run, message string) *api.RunReply {
	q := run.GetQuestion()
	reply := &api.RunReply{Run: run.GetId(), Question: q.GetId(), Text: message}
	if n, err := strconv.Atoi(message); err == nil && n >= 1 && n <= len(q.GetOptions()) {
		reply.Text = q.GetOptions()[n-1]
	}
	if q.GetApproval() {
		allow, plain := map[string]bool{"y": true, "yes": true, "n": false, "no": false}[strings.ToLower(message)]
		reply.Allow, reply.Text = &allow, when(!plain, message)
	}
	return reply
}
