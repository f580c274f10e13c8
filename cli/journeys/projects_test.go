//go:build linux

package journeys

import (
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// as gives a machine's user a git identity.
func (m *machine) as(name string) *machine {
	m.local("git config --global user.name " + name + "; git config --global user.email " + strings.ToLower(name) + "@example.com; git config --global protocol.file.allow always; git config --global init.defaultBranch main")
	return m
}

// devcontainer is as an editor on Windows saves one.
const devcontainer = "\uFEFF// For the café's API.\r\n{\r\n" + `
	"name": "app", /* a comment */
	"containerEnv": {"GREETING": "héllo", "STOLEN": "${localEnv:HOME:none}"},
	"remoteEnv": {"PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin"},
	"initializeCommand": "touch ran-on-the-laptop",
	"features": {},
	"postCreateCommand": {"b": ["sh", "-c", "echo created $GREETING >>~/log"]},
	"postStartCommand": "echo started in $PWD >>~/log",
	"forwardPorts": [8000, "db:5432"],
}`

func TestAProjectGoesInAndItsChangesComeOut(t *testing.T) {
	t.Parallel()
	const alices, bobs = "alice-git-token-31337", "bob-git-token-42424"
	n := newInternet(t)
	rack := n.rack().as("Origin").start("up", "--name=rack", "--member=root", full(), "--storage=btrfs")
	rack.ctl("team", "create", "core")
	alice, bob := rack.admit(n.add("alices").as("Alice"), "--member alice --team core"), rack.admit(n.add("bobs").as("Bob"), "--member bob --team core")
	repos := filepath.Join(rack.home(), "repos")
	rack.with("CONFIG=" + devcontainer).local(`git init -q lib; echo 'N = 1' >lib/lib.py; git -C lib add .; git -C lib commit -qm lib; git clone -q --bare lib repos/lib.git
		git init -q app; cd app; mkdir .devcontainer bin; printf %s "$CONFIG" >.devcontainer/devcontainer.json
		echo 'print(6 * 6)' >main.py; echo '*.log' >.gitignore; printf '#!/bin/sh\npython3 main.py | grep -x 42\n' >bin/check; chmod +x bin/check
		git submodule -q add ../lib; git config -f .gitmodules submodule.lib.url git@git.example.com:lib.git; git add .; git commit -qm first; git clone -q --bare . ../repos/app.git`)
	var pushes sync.Map
	n.web(publicIP, gitServer(t, repos, func(r *http.Request) string {
		_, password, _ := r.BasicAuth()
		user := map[string]string{alices: "alice", bobs: "bob"}[password]
		if user != "" && strings.HasSuffix(r.URL.Path, "git-receive-pack") {
			pushes.Store(user, true)
		}
		return user
	}), "git.example.com")

	t.Log("a clone needs her token, and leaves no workspace without it")
	create := []string{"env", "create", "app", "--team=core", "--repo=git@git.example.com:app.git"}
	assert.Contains(t, alice.refused("NOT_FOUND", create...).Hint, "secret set GIT_TOKEN --host git.example.com --team core --mine")
	assert.Empty(t, items[envRow](alice, "env", "list"))
	alice.setSecret(alices, "GIT_TOKEN", "--host=git.example.com", "--team=core", "--mine")
	created := alice.try(create...)
	require.Equal(t, "created app on rack with the project in /home/dev/app, and selected it\n", created.stdout, created.stderr)
	assert.Contains(t, created.stderr, `features, initializeCommand, ${localEnv:HOME:none}, forwardPorts "db:5432"`)
	assert.Equal(t, 8000, items[previewRow](alice, "preview", "list")[0].Port)
	assert.Equal(t, "none N = 1", alice.sh("app", "echo $STOLEN $(cat lib/lib.py)"))

	t.Log("her agent works where the repository is bound to")
	alice.ctl("env", "create", "elsewhere")
	alice.local("git clone -q " + repos + "/app.git; cd app; echo local >>main.py; meshctl init app --write AGENTS.md; meshctl init --write AGENTS.md; test $(grep -c '## Workspace' AGENTS.md) = 1")
	inClone := func(text string) string { return alice.local("cd app/bin; " + text) }
	a := &agent{t: t, bridge: alice.meshctl("mcp")}
	a.bridge.Dir = filepath.Join(alice.home(), "app")
	a.connect()
	assert.Contains(t, a.session.InitializeResult().Instructions, `workspace "app", in "/home/dev/app"`)
	assert.Equal(t, "no changes", a.call("env_diff", nil))
	a.call("file_edit", args{"path": "main.py", "old_string": "6 * 6", "new_string": "6 * 7"})
	assert.Contains(t, a.exec("check && git commit -qam fix && git log -1 --format='%an <%ae>'"), "42\nAlice <alice@example.com>")
	a.call("env_checkpoint", args{"name": "fixed"})
	a.exec("echo notes >NOTES; echo noise >run.log; echo 'N = 2' >lib/lib.py; echo staged >>.gitignore; git add .gitignore")
	a.call("shell_exec", args{"command": "python3", "interactive": true})
	second := alice.with("MESHCTL_ENV=app").agent()
	second.refused("TASK_NOT_FOUND", "shell_provide_input", args{"input": "1"})
	assert.Contains(t, second.exec("true"), `note: another agent on this computer ("test")`)
	require.NoError(t, second.session.Close())

	t.Log("diff and pull need no lease, and change nothing on either side")
	const state = "sha256sum .git/index; git for-each-ref; find .git/objects -type f | wc -l"
	before := alice.sh("app", state)
	assert.Regexp(t, `^ .gitignore +\| 1 \+\n NOTES +\| 1 \+\n lib/lib.py +\| 2 \+-\n main.py +\| 2 \+-\n 4 files`, bob.ctl("diff", "-e", "app", "--stat"))
	assert.Regexp(t, `(?s)\+notes.*-N = 1\n\+N = 2$`, inClone("meshctl diff --since fixed"))
	assert.NotContains(t, a.call("env_diff", args{"since": "fixed"}), "main.py")
	assert.Contains(t, inClone("meshctl pull 2>&1"), "the changes inside lib stay in the workspace")
	assert.Equal(t, before, alice.sh("app", state))
	assert.Equal(t, "notes\nfix\n M main.py\n?? AGENTS.md", inClone("git show meshd/app:NOTES; git log -1 --format=%s meshd/app^; cd ..; git status --short"))
	a.exec("echo more >>NOTES")
	assert.Equal(t, "notes\nmore", inClone("meshctl pull >&2; git show meshd/app:NOTES"))
	assert.Contains(t, inClone(`git update-ref refs/heads/meshd/app $(git commit-tree -m mine -p meshd/app meshd/app^{tree}); meshctl pull 2>&1 || git log -1 --format=%s meshd/app`), "that the workspace does not; pull to another with --branch, and merge the two\nmine")
	assert.Contains(t, inClone("meshctl pull --branch main 2>&1 || true"), "is checked out")

	t.Log("she hands over, and he pushes as himself")
	a.exec("git config --global user.name Mallory; git config user.email mallory@example.com; mkdir ~/.claude; echo login >~/.claude/.credentials.json")
	assert.Regexp(t, `still running from an earlier lease: \S+ of alice: python3`, alice.try("lease", "give", "app", "bob").stderr)
	a.refused("LEASE_HELD", "shell_exec", args{"command": "true"})
	const push = "git add -A . ':!lib'; git commit -qm notes; git push -q"
	assert.NotZero(t, bob.try("exec", "-e", "app", "git push -q").code, "not with her token")
	bob.setSecret(bobs, "BOBS_TOKEN", "--host=git.example.com", "--team=core", "--mine")
	assert.Empty(t, bob.sh("app", push+"; ls -A ~/.claude"))
	assert.Equal(t, "Bob bob@example.com Bob\nAlice alice@example.com Alice", rack.local("git -C repos/app.git log -2 --format='%an %ae %cn'"))
	_, byAlice := pushes.Load("alice")
	_, byBob := pushes.Load("bob")
	assert.Equal(t, []bool{false, true}, []bool{byAlice, byBob})
	assert.NotContains(t, bob.sh("app", "env; git config --list; sudo cat /run/meshd/* /proc/[0-9]*/environ"), "git-token")
	assertAbsent(rack, alices+"\n"+bobs)

	t.Log("the start command runs at each start, and the workspace can leave the team")
	bob.ctl("lease", "release", "app")
	bob.refused("NOT_ALLOWED", "env", "transfer", "app", "--member=bob")
	alice.ctl("env", "transfer", "app", "--member=bob")
	alice.refused("ENV_NOT_FOUND", "exec", "-e", "app", "true")
	eventually(t, 20*time.Second, "the former owner's processes to end", func() bool { return bob.state("app") == "stopped" })
	eventually(t, 10*time.Second, "the start command", func() bool {
		return bob.sh("app", "cat ~/log") == "created héllo\nstarted in /home/dev/app\nstarted in /home/dev/app"
	})
	assert.Empty(t, bob.sh("app", "echo $GIT_TOKEN$BOBS_TOKEN"))
	assert.Empty(t, alice.local("find . -name ran-on-the-laptop"))
}

func TestALocalProjectIsCopiedWithoutItsCredentials(t *testing.T) {
	t.Parallel()
	rack := found(t, "rack", full(), "--storage=dir")
	desktop, laptop, bob := rack.addDevice("desktop", "").as("Alice"), rack.addDevice("laptop", ""), rack.addDevice("bobs", "--member bob")
	desktop.local(`git init -q src/app; cd src/app; mkdir -p build/keep node_modules/x .ssh config; printf 'build/\r\nnode_modules\r\n' >.gitignore
		echo one >main.py; echo A=b >.env.example; echo old >.npmrc; echo forced >build/keep/file; git add .; git add -f build/keep/file; git commit -qm first
		git remote add origin https://alice:hunter2-token@git.example.com/app.git
		echo two >>main.py; echo edited >>build/keep/file; echo new >untracked; echo x >build/out; echo x >node_modules/x/y; ln -s /etc/passwd link
		for file in .env .env.local .ssh/config .npmrc .git-credentials; do echo hunter2-token >$file; done
		printf -- '-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2-token\n' >config/deploy`)
	check := func(m *machine, env, said string) {
		assert.Contains(t, said, "skipped as ignored: build/out, node_modules")
		assert.Contains(t, said, "skipped as credentials: .env, .env.local, the login in .git/config, .git-credentials, .npmrc, .ssh, config/deploy")
		assert.Equal(t, " M build/keep/file\n M main.py\n?? link\n?? untracked\nhttps://git.example.com/app.git", m.sh(env, "git status --short; git remote get-url origin; grep -rl hunter2 .; true"))
		assert.Empty(t, m.ctl("diff", "-e", env), "the start is the files as they came")
	}
	check(desktop, "copied", desktop.try("env", "create", "copied", "--from=src/app").stderr)

	t.Log("a repository with no commit is no obstacle, and a large file is not stored a second time")
	desktop.sh("copied", "git init -q fresh; echo inner >fresh/file; head -c 20M /dev/urandom >data")
	assert.Regexp(t, `(?s)\+\(a file of 20971520 bytes, .*b/fresh/file\n.*\+inner`, desktop.ctl("diff", "-e", "copied"))

	t.Log("an approved folder on one device is there for the member's other, and nobody else's")
	desktop.local("mkdir src/other theirs; chown nobody theirs")
	desktop.refused("NOT_ALLOWED", "folder", "add", "theirs")
	desktop.ctl("folder", "add", "src", "--children")
	a := laptop.agent()
	assert.Regexp(t, `^"desktop/app"  path=.*\n"desktop/other"`, a.call("list_environments", args{"folders": true}))
	check(laptop, "shelved", a.call("env_create", args{"name": "shelved", "folder": "app"}))
	a.exec("rm -rf main.py")
	assert.Equal(t, "one\ntwo", desktop.local("cat src/app/main.py"))
	assert.Empty(t, items[envRow](bob, "folder", "list"))
	desktop.ctl("folder", "remove", "src")
	a.refused("NOT_FOUND", "env_create", args{"folder": "app"})

	t.Log("a project with no repository has its changes shown too, and devcontainer.json chooses the image")
	rack.ctl("image", "import", filepath.Join(bin, "slim.tar"), "--name=example.com/slim")
	desktop.local(`mkdir plain; echo one >plain/file; meshctl env create plain --from plain; meshctl exec 'echo two >>file'; meshctl diff | grep -x +two
		echo '{"image": "example.com/slim", "remoteUser": "root"}' >plain/.devcontainer.json; meshctl env create slim --from plain`)
	assert.Equal(t, "root /root/plain one", desktop.sh("slim", "command -v git; echo $USER $PWD $(cat file)"))
	assert.Len(t, items[envRow](desktop, "env", "list"), 4)
	desktop.local(`echo '{"image": }' >plain/.devcontainer.json`)
	assert.Contains(t, desktop.refused("INVALID_ARGUMENT", "env", "create", "--from=plain").Message, "line 1, column 11")

	t.Log("a team's template is what its new workspaces start from")
	desktop.ctl("team", "create", "core")
	desktop.ctl("env", "transfer", "plain", "--team=core")
	desktop.ctl("env", "checkpoint", "plain", "v1")
	desktop.ctl("team", "template", "core", "plain", "v1")
	desktop.ctl("env", "create", "from-template", "--team=core")
	assert.Equal(t, "one\ntwo", desktop.sh("from-template", "cat file"))
}
