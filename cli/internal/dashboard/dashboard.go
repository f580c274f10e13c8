// Package dashboard is the page of `meshctl ui`. The server renders it, with
// html/template's escaping, and a small script fetches it again every second.
package dashboard

import (
	"cmp"
	"crypto/rand"
	"embed"
	"html/template"
	"io"
	"io/fs"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/cli/internal/loopback"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

//go:embed static board.html
var files embed.FS

// Dashboard is an http.Handler.
type Dashboard struct {
	client *client.Client
	mux    *http.ServeMux
	page   *template.Template
	token  string
	// ticket can be traded for the token, once.
	ticket atomic.Pointer[string]

	mu      sync.Mutex
	history map[string][]sample
}

// New returns a dashboard with a token of its own.
func New(c *client.Client) *Dashboard {
	d := &Dashboard{client: c, mux: http.NewServeMux(), token: rand.Text()}
	d.page = template.Must(template.New("board.html").Funcs(template.FuncMap{
		"ago": func(t *timestamppb.Timestamp) string { return humanize.Time(t.AsTime()) }, "when": humanize.Time,
	}).ParseFS(files, "board.html"))
	static, _ := fs.Sub(files, "static")
	token := func() string { return d.token }
	d.mux.Handle("GET /", http.FileServerFS(static))
	d.mux.Handle("GET /board", loopback.Guard(token, http.HandlerFunc(d.board)))
	d.mux.Handle("POST /reply", loopback.Guard(token, http.HandlerFunc(d.reply)))
	d.mux.Handle("POST /token", loopback.Guard(func() string { return *cmp.Or(d.ticket.Load(), new("")) }, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if d.ticket.Swap(nil) != nil {
			_, _ = io.WriteString(w, d.token)
		}
	})))
	return d
}

// Link is the path that opens the page. The token is in its fragment, which no request carries.
func (d *Dashboard) Link() string { return "/#token=" + d.token }

// OneTimeLink is Link for a browser's command line, which other users can read.
func (d *Dashboard) OneTimeLink() string {
	ticket := rand.Text()
	d.ticket.Store(&ticket)
	return "/#ticket=" + ticket
}

func (d *Dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	d.mux.ServeHTTP(w, r)
}

func (d *Dashboard) board(w http.ResponseWriter, r *http.Request) {
	b, err := d.gather(r.Context(), r.FormValue("env"))
	if err == nil {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		err = d.page.Execute(w, b)
	}
	if err != nil {
		http.Error(w, fault.From(err).Error(), http.StatusBadGateway)
	}
}

func (d *Dashboard) reply(w http.ResponseWriter, r *http.Request) {
	answer := &api.RunReply{Run: r.FormValue("run"), Question: r.FormValue("question"), Text: r.FormValue("text")}
	if verdict := r.FormValue("verdict"); verdict != "" {
		answer.Allow = new(verdict == "allow")
	}
	workspace := d.client.OfRun(answer.GetRun())
	if _, err := workspace.Agents.Reply(r.Context(), answer); err != nil {
		http.Error(w, fault.From(err).Error(), http.StatusConflict)
	}
	// The run holds the lease for itself.
	_, _ = workspace.Leases.EndHold(r.Context(), client.Empty)
}
