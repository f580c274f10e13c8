// Package config is a node's state directory: its lock, its format version,
// and the settings that are remembered from one start to the next.
package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"net"
	"net/url"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"tailscale.com/atomicfile"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
)

const (
	// File holds the settings.
	File = "config.json"
	// DefaultPort is where hosts listen, on the machine's network or the tailnet.
	DefaultPort = "7420"
)

// Config is the settings. A field that is not set takes its default.
type Config struct {
	Name        string `json:"name,omitempty"`
	Listen      string `json:"listen,omitempty"`
	Tailnet     bool   `json:"tailnet,omitempty"`
	LoginServer string `json:"login_server,omitempty"`
	// SystemTailscale means that a device reaches the tailnet through the machine's own Tailscale.
	SystemTailscale bool   `json:"system_tailscale,omitempty"`
	Storage         string `json:"storage,omitempty"`
	BaseImage       string `json:"base_image,omitempty"`
	PreviewPort     int    `json:"preview_port,omitempty"`
	// DomainListen and ACMEServer are for previews that have a domain.
	DomainListen    string   `json:"domain_listen,omitempty"`
	ACMEServer      string   `json:"acme_server,omitempty"`
	CheckpointEvery Duration `json:"checkpoint_every,omitempty"`
	MaxRuns         int      `json:"max_runs,omitempty"`
	HoldTTL         Duration `json:"hold_ttl,omitempty"`
	HoldIdle        Duration `json:"hold_idle,omitempty"`
	// Metrics is where Prometheus can fetch them. With none they are not collected.
	Metrics string `json:"metrics,omitempty"`
	// Operator is the user, besides root, who may use the node's socket.
	Operator int `json:"operator_uid,omitempty"`
}

// Duration is written as 30s or 5m.
type Duration time.Duration

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(time.Duration(d).String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = Duration(parsed)
	return err
}

func read(dir statedir.Dir) (*hujson.Value, error) {
	data, err := os.ReadFile(dir.Join(File))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if data, _, err = transform.Bytes(unicode.BOMOverride(encoding.UTF8Validator), data); err != nil {
		return nil, unreadable(dir, err)
	} else if len(bytes.TrimSpace(data)) == 0 {
		data = []byte("{\n}\n")
	}
	parsed, err := hujson.Parse(data)
	return &parsed, unreadable(dir, err)
}

func unreadable(dir statedir.Dir, err error) error {
	if err == nil {
		return nil
	}
	return fault.New(fault.Setup, "cannot read %s: %v", dir.Join(File), err).Fix("correct it; docs/configuration.md lists its keys")
}

// Load reads the settings: JSON, in which comments and trailing commas are allowed.
func Load(dir statedir.Dir) (c Config, err error) {
	parsed, err := read(dir)
	if err != nil {
		return c, err
	}
	parsed.Standardize()
	decoder := json.NewDecoder(bytes.NewReader(parsed.Pack()))
	decoder.DisallowUnknownFields()
	err = unreadable(dir, decoder.Decode(&c))
	return c, err
}

// Save stores the settings that have changed, and keeps the file's comments.
func Save(dir statedir.Dir, c Config) error {
	old, err := Load(dir)
	if err != nil || old == c {
		return err
	}
	type operation struct {
		Op    string          `json:"op"`
		Path  string          `json:"path"`
		Value json.RawMessage `json:"value,omitempty"`
	}
	var patch []operation
	before, after := old.Fields(), c.Fields()
	for key, value := range after {
		if !bytes.Equal(before[key], value) {
			patch = append(patch, operation{"add", "/" + key, value})
		}
	}
	parsed, err := read(dir)
	if err != nil {
		return err
	}
	for key := range before {
		if after[key] == nil && parsed.Find("/"+key) != nil {
			patch = append(patch, operation{Op: "remove", Path: "/" + key})
		}
	}
	slices.SortFunc(patch, func(a, b operation) int { return bytes.Compare([]byte(a.Path), []byte(b.Path)) })
	encoded, err := json.Marshal(patch)
	if err := errors.Join(err, parsed.Patch(encoded)); err != nil {
		return err
	}
	parsed.Format()
	return atomicfile.WriteFile(dir.Join(File), parsed.Pack(), 0o600)
}

// Keys lists the file's keys.
func Keys() (keys []string) {
	for field := range reflect.TypeFor[Config]().Fields() {
		keys = append(keys, strings.TrimSuffix(field.Tag.Get("json"), ",omitempty"))
	}
	return keys
}

// Fields returns the settings that are set, by their keys in the file.
func (c Config) Fields() (byKey map[string]json.RawMessage) {
	// Neither can fail on a Config.
	data, _ := json.Marshal(c) //nolint:errchkjson
	_ = json.Unmarshal(data, &byKey)
	return byKey
}

// Check refuses settings that cannot work.
func (c Config) Check() error {
	for _, addr := range []string{c.Listen, c.DomainListen, c.Metrics} {
		_, port, err := net.SplitHostPort(addr)
		if n, portErr := strconv.ParseUint(port, 10, 16); addr != "" && (err != nil || portErr != nil || n == 0) {
			return fault.New(fault.Invalid, "%q is not an address to listen on", addr).Fix("write HOST:PORT, such as 0.0.0.0:%s", DefaultPort)
		}
	}
	for _, server := range []string{c.LoginServer, c.ACMEServer} {
		if u, err := url.Parse(server); server != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
			return fault.New(fault.Invalid, "%q is not a server's URL", server).Fix("start it with https://")
		}
	}
	if every := time.Duration(c.CheckpointEvery); every != 0 && every < time.Second {
		return fault.New(fault.Invalid, "checkpoints cannot be %s apart", every).Fix("give --checkpoint-every at least 1s")
	}
	if c.MaxRuns < 0 {
		return fault.New(fault.Invalid, "--max-runs cannot be negative")
	}
	if c.PreviewPort < 0 || c.PreviewPort > 65535 {
		return fault.New(fault.Invalid, "%d is not a port", c.PreviewPort).Fix("give --preview-port from 1 to 65535")
	}
	if kinds := []string{"auto", "btrfs", "dir"}; c.Storage != "" && !slices.Contains(kinds, c.Storage) {
		return fault.Unknown(fault.Invalid, "kind of storage", c.Storage, kinds, "use auto, btrfs or dir")
	}
	if ttl := time.Duration(c.HoldTTL); ttl != 0 && (ttl < state.MinTTL || ttl > state.MaxTTL) || c.HoldIdle < 0 {
		return fault.New(fault.Invalid, "--hold-ttl or --hold-idle is out of range").Fix("give each between 1s and 168h")
	}
	return fault.CheckName("node", c.Name)
}
