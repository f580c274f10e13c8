// Package sshd is the SSH server that a ProxyCommand runs on the user's own
// machine. It turns SSH's requests into calls of the Go client, so they are
// authorized, leased, audited and reattached like any other, and no image needs an sshd.
package sshd

import (
	"context"
	"io"
	"net"
	"strconv"
	"sync"

	"golang.org/x/crypto/ssh"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/mesh/client"
)

// Server serves one connection for one workspace.
type Server struct {
	Workspace *client.Workspace
	HostKey   ssh.Signer
	// Viewer filters a terminal's output for the client's.
	Viewer func(io.Writer) io.Writer
}

// Serve returns when the client has left, and its sessions have been hung up.
func (s *Server) Serve(ctx context.Context, conn net.Conn) error {
	// The client is the process that started this one, and the node decides what it may do.
	settings := &ssh.ServerConfig{NoClientAuth: true, ServerVersion: "SSH-2.0-meshd"}
	// Left to itself, OpenSSH chooses ChaCha20, which is the slowest here.
	settings.Ciphers = []string{ssh.CipherAES128GCM, ssh.CipherAES256GCM, ssh.CipherAES128CTR}
	settings.AddHostKey(s.HostKey)
	peer, channels, requests, err := ssh.NewServerConn(conn, settings)
	if err != nil {
		return err
	}
	go ssh.DiscardRequests(requests)
	var sessions sync.WaitGroup
	defer sessions.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		select {
		case <-ctx.Done():
			return nil
		case channel, open := <-channels:
			switch {
			case !open:
				return nil
			case channel.ChannelType() == "session":
				sessions.Go(func() { s.session(ctx, channel, peer.User()) })
			default:
				go s.forward(ctx, channel)
			}
		}
	}
}

// forward serves ssh's -L, -D and -W.
func (s *Server) forward(ctx context.Context, request ssh.NewChannel) {
	var to struct {
		Host string
		Port uint32
		Rest []byte `ssh:"rest"`
	}
	if ssh.Unmarshal(request.ExtraData(), &to) != nil || request.ChannelType() != "direct-tcpip" && request.ChannelType() != "direct-streamlocal@openssh.com" {
		_ = request.Reject(ssh.UnknownChannelType, "meshd serves sessions and local forwards")
		return
	}
	address := to.Host
	if request.ChannelType() == "direct-tcpip" {
		address = net.JoinHostPort(to.Host, strconv.FormatUint(uint64(to.Port), 10))
	}
	remote, err := s.Workspace.Dial(ctx, address)
	if err != nil {
		_ = request.Reject(ssh.ConnectionFailed, fault.From(err).Error())
		return
	}
	channel, requests, err := request.Accept()
	if err != nil {
		_ = remote.Close()
		return
	}
	go ssh.DiscardRequests(requests)
	tunnel.Join(channel, remote)
}
