package client

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/url"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Chromium's own sandbox needs user namespaces, which a workspace cannot make. The workspace is the sandbox.
const (
	vncPort, devToolsPort = 6080, 9222
	startBrowser          = `exec 9>/dev/shm/meshd-browser; flock -n 9 || exit 0
export DISPLAY=:77; rm -f /tmp/.X77-lock ~/.config/chromium-meshd/Singleton*
Xvnc :77 -geometry 1280x800 -SecurityTypes None -localhost -rfbport 5977 -AlwaysShared &
websockify --web /usr/share/novnc 127.0.0.1:6080 127.0.0.1:5977 &
until [ -e /tmp/.X11-unix/X77 ] && (: </dev/tcp/127.0.0.1/5977) 2>/dev/null; do sleep 0.05; done; openbox &
while :; do chromium --no-sandbox --test-type --no-first-run --start-maximized --user-data-dir=$HOME/.config/chromium-meshd --remote-debugging-port=9222 about:blank; sleep 1; done`
	awaitBrowser = `for _ in $(seq 600); do curl -sfo /dev/null 127.0.0.1:6080 && curl -sf 127.0.0.1:9222/json/version && exit; sleep 0.1; done; exit 1`
)

// Browser is a Chromium that runs in a workspace.
type Browser struct {
	// URL is a page on which to watch and drive it.
	URL string `json:"Url"`
	// DevTools is an endpoint for Playwright's connectOverCDP on this machine.
	DevTools string
}

// Browser starts Chromium under VNC, unless it runs, and gives it previews for those who may use the workspace.
func (w *Workspace) Browser(ctx context.Context) (b Browser, _ error) {
	err := w.quietly(ctx, &api.StartRequest{Shell: "command -v chromium && command -v Xvnc && command -v websockify && test -d /usr/share/novnc"})
	if fault.Is(err, fault.RemoteFailed) {
		return b, fault.New(fault.FileNotFound, "the workspace has no Chromium with VNC").Fix("create one with `meshctl env create --image %s`", api.BrowserImage)
	} else if err != nil {
		return b, err
	}
	if _, err := w.Tasks.Start(ctx, &api.StartRequest{Shell: startBrowser, Background: true}); err != nil {
		return b, err
	}
	var said bytes.Buffer
	var version struct{ WebSocketDebuggerURL string }
	if _, err := w.Run(ctx, &api.StartRequest{Shell: awaitBrowser}, Streams{Stdout: &said, Stderr: io.Discard}); err != nil {
		return b, err
	}
	_ = json.Unmarshal(said.Bytes(), &version)
	inside, err := url.Parse(version.WebSocketDebuggerURL)
	if err != nil || inside.Path == "" {
		return b, fault.New(fault.StartFailed, "Chromium has not started").Fix("`meshctl task list` has the task that says why")
	}
	// Whatever these ports were open to before, they now give the whole browser.
	screen, err := w.Previews.Add(ctx, &api.PreviewRequest{Preview: &api.Preview{Port: vncPort}})
	if err != nil {
		return b, err
	}
	tools, err := w.Previews.Add(ctx, &api.PreviewRequest{Preview: &api.Preview{Port: devToolsPort}})
	name, port, _ := strings.Cut(strings.TrimPrefix(tools.GetLocalUrl(), "http://"), ".localhost")
	return Browser{screen.GetUrl() + "vnc.html?autoconnect=1&resize=remote", "ws://127.0.0.1" + port + name + inside.EscapedPath()}, err
}
