//go:build linux

package journeys

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// testRelease is the version of bin/release, which `make test` builds and signs with a key of its own.
const testRelease = "0.0.0-test"

// installedIn returns the machine with a directory of its home first on the PATH.
func (m *machine) installedIn(dir string) *machine {
	return m.with("PATH="+filepath.Join(m.home(), dir)+":"+os.Getenv("PATH"), "MESHD_BASE_IMAGE="+filepath.Join(bin, "slim.tar"), "MESHD_LISTEN="+freeAddr(), "MESHD_STORAGE=dir")
}

// runsTheMainJob uses the programs on the PATH, on a host and a device.
func (m *machine) runsTheMainJob() {
	assert.Equal(m.t, "42", m.local(`meshd up -d >&2; laptop="--state-dir $HOME/laptop"; trap 'meshd down --all $laptop >&2' EXIT
		meshctl invite | meshd join -d $laptop --name laptop - >&2; meshctl $laptop env create job >&2; meshctl $laptop exec 'python3 -c "print(6 * 7)"'`))
}

func TestTheReadmeWorksFromAClone(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "rack").installedIn("prefix/bin")
	m = m.with("PREFIX="+m.home()+"/prefix", "GOCACHE="+os.Getenv("GOCACHE"), "GOMODCACHE="+os.Getenv("GOMODCACHE"), "GOPROXY=off", "CHECKOUT="+filepath.Dir(bin))
	m.local(`mkdir origin .codex; git config --global safe.directory '*'
		(cd "$CHECKOUT"; git ls-files -zco --exclude-standard | tar --null --ignore-failed-read -T- -c) | tar -x -C origin; cd origin; git init -q; git add .
		git -c user.name=a -c user.email=a@a.test commit -qm all; git clone -q "file://$PWD" ../clone`)
	readme, err := os.ReadFile("../../README.md")
	require.NoError(t, err)
	script := "cd clone\n"
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(readme, -1) {
		// That one is what runs this test.
		script += regexp.MustCompile(`(?m)^make test.*`).ReplaceAllString(string(block[1]), "")
	}
	out := m.local(script)
	for _, want := range []string{`Hello from dev@hello, with Python 3`, `codex +changed`, `http://8000\.\w+\.localhost`, `api-try2`} {
		assert.Regexp(t, want, out)
	}
	assert.Regexp(t, `^the node and its workspaces are down\n(?s:.*)Hello from dev@hello`, m.local("meshd down --all; cd clone; make -s up"))

	other := newMachine(t, "other").installedIn("go/bin")
	m.local("cd clone; CGO_ENABLED=0 GOBIN=" + other.home() + "/go/bin go install -trimpath ./cli/...")
	other.runsTheMainJob()
}

func TestThePackageRunsTheMainJob(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "rack").installedIn("root/usr/bin").with("DEB=" + filepath.Join(bin, "release", "meshd_"+testRelease+"_"+runtime.GOARCH+".deb"))
	assert.Contains(t, m.local(`dpkg-deb -x "$DEB" root; dpkg-deb -f "$DEB" Depends`), "runc, btrfs-progs, mmdebstrap")
	assert.Contains(t, m.local("cat root/lib/systemd/system/meshd.service root/usr/share/bash-completion/completions/meshctl"), "\nKillMode=process\n")
	m.runsTheMainJob()
}

func TestNodesUpgradeOneAtATimeUnderRunningWork(t *testing.T) {
	t.Parallel()
	release := filepath.Join(bin, "release")
	server := httptest.NewServer(http.FileServer(http.Dir(release)))
	defer server.Close()
	rack := newMachine(t, "rack").installedIn("own").with("RELEASE=" + release)
	rack.meshd = filepath.Join(rack.home(), "own", "meshd")
	rack.local("mkdir own; cd " + bin + "; cp meshd meshctl meshd-guest meshd-shim ~/own")
	rack.start("up", "--name=rack", "--member=alice")
	laptop := rack.addDevice("laptop", "")
	laptop.ctl("env", "create", "api")
	a := laptop.agent()
	a.open("python3 -q")
	a.call("shell_provide_input", args{"input": "kept = 42"})

	t.Log("a release that does not check out changes nothing")
	rack.local(`cp -r "$RELEASE" bad; cp -r bad forged; ssh-keygen -q -t ed25519 -N '' -f other
		for f in bad/*_linux_*.tar.gz; do echo >>"$f"; done; echo >>forged/SHA256SUMS`)
	for args, why := range map[string]string{
		`bad --key "$RELEASE/release.pub"`: "does not match its checksum", `forged --key "$RELEASE/release.pub"`: "not signed by the trusted key",
		`"$RELEASE" --key other.pub`: "not signed by the trusted key", `"$RELEASE"`: "knows no release key", `absent --key other.pub`: "cannot get SHA256SUMS",
	} {
		assert.Contains(t, rack.local("! meshctl update "+args+" 2>&1"), why)
	}
	assert.Equal(t, api.Version+"\nmeshctl\nmeshd\nmeshd-guest\nmeshd-shim", rack.local("meshctl version --jq .Data.Version; ls -A own"))

	assert.Contains(t, rack.local("meshctl update "+server.URL+` --key "$RELEASE/release.pub"`), "installed "+testRelease)
	assert.Contains(t, rack.local("meshctl doctor"), "meshctl is "+testRelease+", and the running node "+api.Version)
	rack.down()
	rack.start("up")
	assert.Contains(t, a.call("shell_provide_input", args{"input": "kept"}), "\n42\n")
	assert.Contains(t, a.exec("/.meshd/meshd-guest --version"), api.Version, "the old guest still serves")
	assert.Equal(t, fault.Finding{
		Name: "versions", Status: fault.Warning, Detail: "this node has " + api.Version + ", and rack has " + testRelease, Fix: "upgrade the older ones, hosts first and one at a time",
	}, laptop.finding("versions"))
	laptop.ctl("env", "cold-reset")
	assert.Contains(t, a.exec("/.meshd/meshd-guest --version"), testRelease)

	t.Log("a release knows its own key")
	assert.Contains(t, rack.local(`meshctl update "$RELEASE"; sh "$RELEASE/install.sh" "$RELEASE" "a b"; "a b/meshctl" version`), "meshctl "+testRelease)
}
