//go:build linux && vm

package journeys

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// server is a virtual machine with no network, and a root shell in it.
type server struct {
	m     *machine
	qemu  *exec.Cmd
	input io.Writer
	lines *bufio.Scanner
}

func (s *server) powerOn() {
	began := time.Now()
	// With two processors, emulation races with the kernel's patching of its own code.
	s.qemu = s.m.command("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "3G", "-nodefaults", "-display", "none", "-no-reboot", "-nic", "none",
		"-kernel", bin+"/vm/kernel", "-initrd", bin+"/vm/initrd", "-append", "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off", "-serial", "file:console",
		"-drive", "file=disk,format=raw,if=virtio", "-drive", "file=inputs.tar,format=raw,if=virtio,readonly=on", "-device", "virtio-rng-pci",
		"-chardev", "stdio,id=shell,signal=off", "-device", "virtio-serial", "-device", "virtserialport,chardev=shell,name=test")
	s.input, _ = s.qemu.StdinPipe()
	output, _ := s.qemu.StdoutPipe()
	s.lines = bufio.NewScanner(output)
	require.NoError(s.m.t, s.qemu.Start())
	require.Equal(s.m.t, "ready", s.next())
	s.m.t.Log("booted in", time.Since(began).Round(time.Second))
}

// cutPower loses all that the machine has not written to its disk, and returns what it had still printed.
func (s *server) cutPower() (lines []string) {
	_ = s.qemu.Process.Kill()
	for s.lines.Scan() {
		lines = append(lines, s.lines.Text())
	}
	_ = s.qemu.Wait()
	return lines
}

func (s *server) next() string {
	defer time.AfterFunc(5*time.Minute, func() { _ = s.qemu.Process.Kill() }).Stop()
	require.True(s.m.t, s.lines.Scan(), "the machine has stopped answering")
	return s.lines.Text()
}

func (s *server) begin(script string) {
	_, err := fmt.Fprintf(s.input, `bash -ec "$(echo %s | base64 -d)" </dev/null 2>&1; printf '\nexit status %%d\n' $?`+"\n", base64.StdEncoding.EncodeToString([]byte(script)))
	require.NoError(s.m.t, err)
}

func (s *server) sh(script string) string {
	s.m.t.Helper()
	s.begin(script)
	var output strings.Builder
	for {
		line := s.next()
		if status, over := strings.CutPrefix(line, "exit status "); over && status != "0" {
			s.m.t.Fatalf("%s\n%s\n%s", script, output.String(), s.sh("tail -n 30 /var/lib/meshd/meshd.log; journalctl -n 30 --no-pager; true"))
		} else if over {
			return strings.TrimSpace(output.String())
		}
		output.WriteString(line + "\n")
	}
}

func TestOnAServer(t *testing.T) {
	s := &server{m: newMachine(t, "vm")}
	s.m.local(fmt.Sprintf("cp --sparse=always %s/vm/disk .; tar -cf inputs.tar -C %[1]s slim.tar -C release meshd_%s_amd64.deb", bin, testRelease))
	s.powerOn()
	defer s.cutPower()
	t.Log(s.sh("uname -r; systemctl --version | head -n 1; runc --version | head -n 1"))
	assert.Equal(t, "cgroup2fs", s.sh("stat -fc %T /sys/fs/cgroup"))
	s.sh(`cd /root; tar -xf /dev/vdb; dpkg -i meshd_*.deb; sync
		meshd up -d --member alice --base-image /root/slim.tar; meshd service install
		meshctl profiles set tight --memory=128M --processes=100 --cpus=0.5 --disk=100M; meshctl env create small --profile=tight; meshctl env create api`)
	t.Log(s.sh("meshctl doctor"))
	assert.Equal(t, "42", s.sh(`laptop='--state-dir /root/laptop'; meshctl invite 2>/dev/null | meshd join -d --device $laptop --name laptop - >/dev/null 2>&1
		meshctl $laptop exec -e api 'python3 -c "print(6 * 7)"'; meshd down $laptop >/dev/null`))
	enforcesLimits(s)

	t.Log("a task outlives a restart, a crash and an upgrade of the service")
	task := s.sh(`meshctl exec -e api --background 'until [ -e go ]; do sleep 1; done; echo survived >result'`)
	s.sh(`systemctl restart meshd; kill -9 "$(systemctl show -P MainPID meshd)"; sleep 3; until meshctl status; do sleep 1; done; dpkg -i /root/meshd_*.deb; sync`)
	assert.Equal(t, "survived", s.sh(`meshctl exec -e api --timeout=1m 'touch go; until [ -s result ]; do sleep 1; done; cat result'`), task)

	t.Log("a reboot lets processes save their work")
	s.sh(`meshctl exec -e api --background 'trap "echo kept >unflushed; exit" TERM; touch set; sleep 999 & wait'; meshctl exec -e api 'until [ -e set ]; do sleep 1; done'`)
	s.begin("systemctl reboot")
	hung := time.AfterFunc(70*time.Second, func() { _ = s.qemu.Process.Kill() })
	_ = s.qemu.Wait()
	assert.True(t, hung.Stop(), "the shutdown waits for something")
	s.powerOn()
	assert.Equal(t, "kept", s.sh("meshctl exec -e api 'cat unflushed'"))

	for round, during := range []string{"write", "checkpoint", "commit"} {
		losesNothingAcknowledged(s, round, during)
	}

	s.sh("dpkg -r meshd")
	assert.Empty(t, s.sh(`set +e; grep meshd /proc/mounts; losetup -a; ls -d /sys/fs/cgroup/meshd-* 2>/dev/null; grep -h '^meshd' /proc/[0-9]*/comm; true`))
}

func enforcesLimits(s *server) {
	t := s.m.t
	// systemd takes back the controllers that it sees no use for.
	s.sh("systemctl daemon-reload")
	assert.Equal(t, "50000 100000\n134217728\n0", s.sh(`meshctl exec -e small 'cd /sys/fs/cgroup; cat cpu.max memory.max memory.swap.max'`))
	assert.Contains(t, s.sh(`! meshctl exec -e small 'tail /dev/zero'`), "out of memory")
	assert.Contains(t, s.sh(`! meshctl exec -e small 'head -c 150M /dev/zero >big'; meshctl exec -e small 'rm big'`), "Disk quota exceeded")
	assert.Contains(t, s.sh(`! meshctl exec -e small 'exec sh -c "for n in \$(seq 150); do sleep 20 & done"'`), "Cannot fork")
	s.sh(`! meshctl exec -e api 'echo max | sudo tee /sys/fs/cgroup/memory.max' || exit 1; ! meshctl exec -e api 'unshare --user true'`)
	assert.Equal(t, "small is sleeping\nawake", s.sh("meshctl env sleep small; meshctl exec -e small echo awake"))
}

// losesNothingAcknowledged has each loop print, for every step that succeeds, a command that checks it.
func losesNothingAcknowledged(s *server, round int, during string) {
	s.m.t.Log("the power is cut during a", during)
	s.begin(fmt.Sprintf(`cd /root; head -c 300K /dev/urandom >data; sum=$(sha256sum <data)
		loop() { for n in $(seq %d00 %[1]d99); do check=$($1 $n) && echo "$1 $check"; done; }
		write() { echo $1 >file; meshctl cp file api:file$1 >/dev/null 2>&1 && meshctl cp data api:copy$1 >/dev/null 2>&1 &&
			echo "meshctl exec -e api 'grep -x $1 file$1 && test \"\$(sha256sum <copy$1)\" = \"$sum\"'"; }
		checkpoint() { meshctl exec -e api "echo $1 >marker" && meshctl env checkpoint api point$1 >/dev/null &&
			echo "meshctl env fork api check --checkpoint point$1; meshctl exec -e check 'grep -x $1 marker'; meshctl env delete check --purge"; }
		commit() { meshctl team create team$1 >/dev/null && echo "meshctl team members team$1"; }
		create() { meshctl env create new$1 >/dev/null 2>&1 && echo "meshctl exec -e new$1 true; meshctl env delete new$1 --purge"; }
		loop write & loop checkpoint & loop commit & (loop create | head -n 2) & wait`, round+1))
	var acknowledged []string
	for seen := 0; seen < 3; {
		if acknowledged = append(acknowledged, s.next()); strings.HasPrefix(acknowledged[len(acknowledged)-1], during) {
			seen++
		}
	}
	time.Sleep(rand.N(700 * time.Millisecond))
	acknowledged = append(acknowledged, s.cutPower()...)
	s.powerOn()
	kinds := map[string]int{}
	for _, line := range acknowledged {
		kind, check, _ := strings.Cut(line, " ")
		s.sh(check)
		kinds[kind]++
	}
	s.m.t.Log("all there:", kinds)
	s.sh(`for env in $(meshctl env list --jq '.Data.Items[].Name'); do meshctl exec -e $env true; done`)
}
