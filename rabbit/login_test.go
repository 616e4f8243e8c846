package rabbit_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// sockets is a dialer whose connections can be counted and cut.
type sockets struct {
	mu  sync.Mutex
	all []net.Conn
}

func (s *sockets) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.all = append(s.all, conn)
	}
	return conn, err
}

func (s *sockets) cut() (count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, conn := range s.all {
		_ = conn.Close()
	}
	return len(s.all)
}

func (s server) rotatedPassword(t *testing.T) {
	user := uniqueName()
	var password atomic.Value
	rotate := func(to string) {
		s.put(t, "users/"+user, fmt.Sprintf(`{"password": %q, "tags": "management"}`, to))
		password.Store(to)
	}
	rotate("first")
	s.permit(t, "/", user, ".*", ".*", ".*")
	var links sockets
	c := open(t, s.URL+"?management="+s.ManagementAddr, mq.WithDialer(links.dial),
		mq.WithCredentialsFunc(func(context.Context) (string, string, error) { return user, password.Load().(string), nil }))
	attempts := subscribe(t, c, user, "g", nil)
	rotate("second")
	links.cut()
	publish(t, c, user, mq.Message{ID: "after"})
	expectIDs(t, attempts, "after")
	_, err := c.Topics(t.Context())
	must(t, err)
}

// The certificate that the client opened with comes to name a user who is no more.
func (s server) renewedCertificate(t *testing.T) {
	user, dir := uniqueName(), t.TempDir()
	cert, key := filepath.Join(dir, "cert"), filepath.Join(dir, "key")
	install := func(c testbroker.Certificate) {
		for to, from := range map[string]string{cert: c.CertFile, key: c.KeyFile} {
			content, err := os.ReadFile(from)
			must(t, err)
			must(t, os.WriteFile(to, content, 0o600))
		}
	}
	s.put(t, "users/"+user, `{"password": "unused", "tags": ""}`)
	s.permit(t, "/", user, ".*", ".*", ".*")
	install(s.ca.Issue(t, user))
	var links sockets
	c := open(t, fmt.Sprintf("amqps://%s?cacertfile=%s&certfile=%s&keyfile=%s&server_name_indication=localhost&verify=verify_peer",
		s.TLSAddr, s.ca.File, cert, key), mq.WithDialer(links.dial))
	install(s.ca.Client)
	s.permit(t, "/", user, "^$", "^$", "^$")
	links.cut()
	roundTrip(t, c)
}

const tokenKey = "the tests' own signing key, of no use elsewhere"

func token(expires time.Time) string {
	encode := base64.RawURLEncoding.EncodeToString
	claims := fmt.Sprintf(`{"sub":"app","aud":"mq","exp":%d,"scope":"mq.configure:*/* mq.write:*/*/* mq.read:*/*/*"}`, expires.Unix())
	signed := encode([]byte(`{"alg":"HS256","kid":"test"}`)) + "." + encode([]byte(claims))
	mac := hmac.New(sha256.New, []byte(tokenKey))
	mac.Write([]byte(signed))
	return signed + "." + encode(mac.Sum(nil))
}

func (s server) expiringToken(t *testing.T) {
	const life = 15 * time.Second
	var links sockets
	c := open(t, s.URL+"?heartbeat=4", mq.WithDialer(links.dial),
		mq.WithCredentialsFunc(func(context.Context) (string, string, error) { return "", token(time.Now().Add(life)), nil }))
	roundTrip(t, c)
	time.Sleep(life + time.Second)
	roundTrip(t, c)
	if count := links.cut(); count != 2 {
		t.Errorf("the client made %d connections, want 2", count)
	}
}
