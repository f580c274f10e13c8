//go:build linux

package gateway

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"

	"github.com/meshd-project/meshd/runtime/layout"
)

// authority signs for the hosts that have secrets. Only this node's workspaces trust it, and its key is in none.
type authority struct {
	tls.Certificate
	pem []byte
	// leafKey is that of every certificate that it issues.
	leafKey *ecdsa.PrivateKey
}

func loadAuthority(dir string) (*authority, error) {
	path := filepath.Join(dir, "gateway.pem")
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if data, err = newAuthority(); err == nil {
			err = renameio.WriteFile(path, data, 0o600)
		}
	}
	if err != nil {
		return nil, err
	}
	a := &authority{}
	if a.Certificate, err = tls.X509KeyPair(data, data); err != nil {
		return nil, &fs.PathError{Op: "read", Path: path, Err: err}
	}
	a.pem = encode("CERTIFICATE", a.Leaf.Raw)
	a.leafKey, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	return a, err
}

func encode(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

func newAuthority() ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "meshd gateway " + rand.Text()[:8]}, NotBefore: time.Now().AddDate(-1, 0, 0), NotAfter: time.Now().AddDate(50, 0, 0),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, keyErr := x509.MarshalPKCS8PrivateKey(key)
	return slices.Concat(encode("CERTIFICATE", certificate), encode("PRIVATE KEY", private)), errors.Join(err, keyErr)
}

func (a *authority) issue(name string) (*tls.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"meshd gateway"}}, DNSNames: []string{name}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 0, 1),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, a.Leaf, a.leafKey.Public(), a.PrivateKey)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: a.leafKey}, err
}

// systemRoots returns the certificates that this machine trusts, and nothing else that their file may hold.
func systemRoots() (roots []byte) {
	for _, path := range append([]string{os.Getenv("SSL_CERT_FILE")}, layout.Bundles...) {
		data, _ := os.ReadFile(path)
		if roots = layout.Without(data, nil); len(roots) > 0 {
			break
		}
	}
	return roots
}
