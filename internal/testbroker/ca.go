package testbroker

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"
)

// CA is a throw-away certificate authority. A second one makes a stranger whom
// nobody should trust.
type CA struct {
	File   string      // the root certificate, in PEM
	Server Certificate // for localhost, 127.0.0.1 and [FaultIP]
	Client Certificate // its common name is [User]

	dir  string
	root tls.Certificate
}

// Certificate is a key pair, both loaded and as PEM files.
type Certificate struct {
	TLS               tls.Certificate
	CertFile, KeyFile string
}

// NewCA makes an authority whose files last as long as t.
func NewCA(t T) *CA {
	t.Helper()
	dir, remove, err := scratchDir("ca")
	check(t, err)
	t.Cleanup(func() { _ = remove() })
	ca := &CA{dir: dir}
	root, err := ca.sign(&x509.Certificate{
		Subject:               pkix.Name{CommonName: filepath.Base(dir)},
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign,
	})
	check(t, err)
	ca.root, ca.File = root.TLS, root.CertFile
	ca.Server = ca.Issue(t, "localhost", "localhost", loopback, FaultIP)
	ca.Client = ca.Issue(t, User)
	return ca
}

// Issue signs a certificate that a client can present, or a server on one of hosts.
func (ca *CA) Issue(t T, commonName string, hosts ...string) Certificate {
	t.Helper()
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: commonName},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	cert, err := ca.sign(template)
	check(t, err)
	return cert
}

// ClientConfig trusts this authority alone, and presents no certificate.
func (ca *CA) ClientConfig() *tls.Config { return &tls.Config{RootCAs: ca.pool()} }

// MutualConfig is [CA.ClientConfig] with the client's certificate.
func (ca *CA) MutualConfig() *tls.Config {
	return &tls.Config{RootCAs: ca.pool(), Certificates: []tls.Certificate{ca.Client.TLS}}
}

// ServerConfig presents the server's certificate, and verifies a client's if it has one.
func (ca *CA) ServerConfig() *tls.Config {
	return &tls.Config{
		Certificates: []tls.Certificate{ca.Server.TLS},
		ClientCAs:    ca.pool(),
		ClientAuth:   tls.VerifyClientCertIfGiven,
	}
}

func (ca *CA) pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.root.Leaf)
	return pool
}

func (ca *CA) sign(template *x509.Certificate) (Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return Certificate{}, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 0, 7)
	issuer, issuerKey := ca.root.Leaf, ca.root.PrivateKey
	if template.IsCA {
		issuer, issuerKey = template, key
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, issuer, key.Public(), issuerKey)
	if err != nil {
		return Certificate{}, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key) // the one form that Java reads
	if err != nil {
		return Certificate{}, err
	}
	stem := filepath.Join(ca.dir, rand.Text())
	c := Certificate{CertFile: stem + ".crt", KeyFile: stem + ".key"}
	if err := errors.Join(writePEM(c.CertFile, "CERTIFICATE", certDER), writePEM(c.KeyFile, "PRIVATE KEY", keyDER)); err != nil {
		return Certificate{}, err
	}
	c.TLS, err = tls.LoadX509KeyPair(c.CertFile, c.KeyFile)
	return c, err
}

func writePEM(path, kind string, der []byte) error {
	return os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600)
}
