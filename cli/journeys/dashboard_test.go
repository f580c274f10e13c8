//go:build linux

package journeys

import (
	"flag"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var screenshots = flag.String("screenshots", "", "write the dashboard's to this directory")

func TestTheDashboard(t *testing.T) {
	t.Parallel()
	rack := found(t, "rack1", slim(), "--storage=dir")
	rack.addServer("rack2", slim(), "--storage=dir")
	rack.addServer("rack3", "--storage=dir")
	rack.ctl("team", "create", "core")
	m, bob := rack.addDevice("laptop", ""), rack.addDevice("bobs-mac", "--member bob --team core")
	m.awaitVoters(3)
	url := m.serving("ui").URL
	origin, _, _ := strings.Cut(url, "/#")
	assert.Equal(t, http.StatusUnauthorized, newVisitor(t, dialLocalhost, nil).status(origin+"/board"))
	b := newBrowser(t, nil)
	b.open(origin)
	b.awaitText("Open the link")
	b.open(url)
	b.awaitText("quorum can lose 1")
	assert.Equal(t, "5 9 rack1", b.eval(`[document.querySelectorAll("#mesh g").length, document.querySelectorAll("#mesh line").length, document.querySelector(".leader text").textContent].join(" ")`))
	assert.Equal(t, origin+"/", b.eval("document.cookie + location.href"))

	t.Log("it follows the mesh with no reload")
	m.ctl("env", "create", "docs", "--node=rack2", "--description=The manual")
	m.ctl("env", "sleep")
	m.ctl("env", "create", "web", "--node=rack2", "--description=Checkout page")
	m.ctl("preview", "add", "5173")
	m.ctl("env", "create", "api", "--team=core", "--node=rack1", "--description=Billing service")
	m.ctl("lease", "acquire", "api")
	background(t, bob.meshctl("lease", "acquire", "api", "--wait"))
	m.ctl("cp", testdata(t, "acp.py"), ":")
	run := m.awaitRun(m.startRun("ask", scripted), "waiting")
	a := m.agent()
	a.open("python3 -q")
	a.call("shell_provide_input", args{"input": "sum(range(10))"})
	for _, text := range []string{"Billing service", "sleeping", "5173.", "the web"} {
		b.awaitText(text)
	}
	assert.Regexp(t, `api\s+alice\s.*\sbob`, b.eval(`document.querySelector("#leases").innerText`))
	b.eval(`[...document.querySelectorAll("[data-env]")].find(e => e.textContent == "api").click()`)
	b.awaitText(">>> sum(range(10))\n45")
	assert.Regexp(t, `\d%\s+[\d.]+ MiB`, b.eval(`document.querySelector(".chosen").innerText`))
	if *screenshots != "" {
		photograph(m, b)
	}
	b.eval(`document.querySelector("[value=allow]").click()`)
	assert.Equal(t, "yes", m.awaitRun(run, "succeeded").Text)
	assert.Equal(t, "sleeping", m.state("docs"))

	t.Log("what people and workspaces have written stays text")
	const markup = `<img src=x onerror="document.title=1"></pre></section>`
	m.ctl("env", "edit", "--description", markup+"one")
	m.startRun("echo '"+markup+"two'", scripted)
	a.call("shell_provide_input", args{"input": "'" + markup + "three'"})
	for _, where := range []string{"one", "two", "three"} {
		b.awaitText(markup + where)
	}
	assert.Equal(t, "0", b.eval("document.images.length"))
	m.down()
	b.awaitText("meshd is not running")
}

// photograph first gives the plots something to show.
func photograph(m *machine, b *browser) {
	for env, pace := range map[string]string{"api": "0.7", "web": "2.3"} {
		m.ctl("exec", "-e", env, "--background", "for i in $(seq 40); do python3 -c 'import sys, time; x = list(range(int(sys.argv[1]) % 7 * 600000)); time.sleep("+pace+")' $i; done")
	}
	time.Sleep(time.Minute)
	for _, scheme := range []string{"light", "dark"} {
		var png []byte
		require.NoError(m.t, b.run(chromedp.EmulateViewport(1280, 720), emulation.SetEmulatedMedia().WithFeatures([]*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}),
			chromedp.FullScreenshot(&png, 100)))
		require.NoError(m.t, os.WriteFile(filepath.Join(*screenshots, "dashboard-"+scheme+".png"), png, 0o644))
	}
}
