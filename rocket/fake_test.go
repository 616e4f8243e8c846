package rocket

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// answer returns the bytes that a fake server sends for a request.
type answer func(request *remoting.Command) []byte

func replying(reply remoting.Command) answer {
	return func(request *remoting.Command) []byte { return remoting.AppendReply(nil, request, &reply) }
}

func raw(frame string) answer { return func(*remoting.Command) []byte { return []byte(frame) } }

// fake starts a name server and broker in one, which is healthy but for the given answers.
func fake(t *testing.T, answers map[remoting.Code]answer) (url string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	broker := fmt.Sprintf(`{"brokerName":"b","cluster":"c","brokerAddrs":{0:%q}}`, listener.Addr())
	healthy := map[remoting.Code]string{
		remoting.GetCluster: `{"brokerAddrTable":{"b":` + broker + `}}`,
		remoting.GetRoute:   `{"brokerDatas":[` + broker + `],"queueDatas":[{"brokerName":"b","perm":6,"readQueueNums":1,"writeQueueNums":1}]}`,
	}
	var serving sync.WaitGroup
	serve := func(socket net.Conn) {
		defer func() { _ = socket.Close() }()
		for in := bufio.NewReader(socket); ; {
			request, err := remoting.ReadCommand(in)
			if err != nil {
				return
			}
			code := remoting.Code(request.Code)
			reply := answers[code]
			if reply == nil {
				reply = replying(remoting.Command{Version: remoting.Version5, Body: []byte(healthy[code])})
			}
			_, _ = socket.Write(reply(request))
		}
	}
	serving.Go(func() {
		for socket, err := listener.Accept(); err == nil; socket, err = listener.Accept() {
			serving.Go(func() { serve(socket) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		serving.Wait() // for ever, if the client has left a socket open
	})
	return "rocketmq://" + listener.Addr().String()
}

func TestOpenRefuses(t *testing.T) {
	for name, c := range map[string]struct {
		code  remoting.Code
		reply answer
		kind  error
		words string
	}{
		"an old broker":     {remoting.Unregister, replying(remoting.Command{Version: 373}), driver.ErrUnsupported, "4.8.0"},
		"a web server":      {remoting.GetCluster, raw("HTTP/1.1 400 Bad Request\r\n\r\n"), remoting.ErrMalformed, "remoting port"},
		"a negative length": {remoting.GetCluster, raw("\xff\xff\xff\xff\x01\x00\x00\x00"), remoting.ErrMalformed, ""},
		"broken JSON":       {remoting.GetCluster, replying(remoting.Command{Body: []byte("{")}), remoting.ErrMalformed, ""},
		"no brokers":        {remoting.GetCluster, replying(remoting.Command{Body: []byte("{}")}), driver.ErrUnavailable, "no broker"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := mq.Open(t.Context(), fake(t, map[remoting.Code]answer{c.code: c.reply}))
			wantError(t, err, c.kind, c.words)
		})
	}
	url := fake(t, nil)
	for suffix, words := range map[string]string{
		"/prod": "namespace", "?namespace=a.b": "namespace", "?namespace=a%25b": "namespace", "?queues=0": "queues",
		"?address_server=http://localhost/nsaddr": "both", "?topics=a:b.c": "ALIAS:NAME",
	} {
		_, err := mq.Open(t.Context(), url+suffix)
		wantError(t, err, driver.ErrInvalid, words)
	}
	_, err := mq.Open(t.Context(), url, mq.WithCredentials("key", ""))
	wantError(t, err, driver.ErrInvalid, "secret key")
	_, err = mq.Open(t.Context(), "rocketmq://")
	wantError(t, err, driver.ErrInvalid, "name server")
}

func TestAddressServer(t *testing.T) {
	t.Parallel()
	gone, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer func() { _ = gone.Close() }() // it never answers
	var list atomic.Pointer[string]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.String() != "/rocketmq/nsaddr-unit?nofix=1" {
			http.NotFound(w, r)
			return
		}
		_, _ = fmt.Fprintln(w, *list.Load())
	}))
	defer server.Close()
	address, live := server.URL+"/rocketmq/nsaddr-unit?nofix=1", strings.TrimPrefix(fake(t, nil), "rocketmq://")
	list.Store(new(gone.Addr().String() + ";" + live))
	must(t, open(t, "rocketmq://?address_server="+address).Ping(t.Context()))

	for _, url := range []string{address, "rocketmq://" + address} {
		_, err := mq.Open(t.Context(), url)
		wantError(t, err, driver.ErrInvalid, "rocketmq://?address_server=")
	}
	_, err = mq.Open(t.Context(), "rocketmq://?address_server="+server.URL)
	wantError(t, err, driver.ErrUnavailable, "404")

	// A list whose name servers have all gone is asked for again.
	cfg := withParam(testConfig(t, ""), keyAddressServer, address)
	cfg.WriteTimeout = time.Second
	c, err := newConn(cfg)
	must(t, err)
	defer func() { _ = c.Close() }()
	list.Store(new(gone.Addr().String()))
	wantError(t, c.greet(t.Context()), driver.ErrUnavailable)
	list.Store(&live)
	eventually(t, "the new name server is asked", func() bool {
		brokers, _, _ := c.listBrokers(t.Context())
		return len(brokers) == 1
	})
}

func publishTo(t *testing.T, answers map[remoting.Code]answer, bodies ...string) (batch []*driver.Outgoing) {
	c := openDriver(t, testConfig(t, fake(t, answers)))
	for _, body := range bodies {
		batch = append(batch, &driver.Outgoing{To: driver.Address{Topic: "t"}, Message: driver.Message{ID: "id", Body: []byte(body)}})
	}
	c.Publish(t.Context(), batch)
	return batch
}

func TestSendOutcomes(t *testing.T) {
	refusing := func(status remoting.Status, remark string) answer {
		return replying(remoting.Command{Code: int(status), Remark: remark})
	}
	for name, c := range map[string]struct {
		reply answer
		want  error
	}{
		"flush timeout":    {refusing(10, ""), driver.ErrUnreplicated},
		"no replica":       {refusing(11, ""), driver.ErrUnreplicated},
		"too few replicas": {refusing(remoting.SystemError, "in-sync replicas not enough"), driver.ErrUnavailable},
		"replica timeout":  {refusing(12, ""), driver.ErrUnreplicated},
		"unknown status":   {refusing(-7, "\x1b[2J"), driver.ErrUnconfirmed},
		"garbage":          {raw("\x00\x00\x00\x08\x01\x00\x00\x04????"), driver.ErrUnconfirmed},
		"busy":             {refusing(remoting.SystemBusy, ""), driver.ErrUnavailable},
		"disk full":        {refusing(remoting.ServiceNotAvailable, ""), driver.ErrUnavailable},
		"no grant":         {refusing(remoting.NoPermission, ""), driver.ErrDenied},
		"no grant on 4.9":  {refusing(remoting.SystemError, "org.apache.rocketmq.acl.common.AclException: No default permission for topic=t"), driver.ErrDenied},
		"a confirm that nobody asked for": {func(request *remoting.Command) []byte {
			return append(replying(remoting.Command{})(&remoting.Command{}), refusing(remoting.SystemBusy, "")(request)...)
		}, driver.ErrUnavailable},
	} {
		t.Run(name, func(t *testing.T) {
			wantError(t, publishTo(t, map[remoting.Code]answer{remoting.Send: c.reply}, "m")[0].Err, c.want)
		})
	}
	t.Run("one bad message in a batch", func(t *testing.T) {
		illegal := refusing(remoting.MessageIllegal, "msg body or properties length not matched")
		batch := publishTo(t, map[remoting.Code]answer{remoting.SendBatch: illegal, remoting.Send: func(request *remoting.Command) []byte {
			if string(request.Body) == "bad" {
				return illegal(request)
			}
			return refusing(remoting.OK, "")(request)
		}}, "good", "bad")
		must(t, batch[0].Err)
		wantError(t, batch[1].Err, driver.ErrTooLarge)
	})
	t.Run("a route with too many queues", func(t *testing.T) {
		route := replying(remoting.Command{Body: []byte(`{"queueDatas":[{"writeQueueNums":2000000000}]}`)})
		wantError(t, publishTo(t, map[remoting.Code]answer{remoting.GetRoute: route}, "m")[0].Err, remoting.ErrMalformed)
	})
}

// The proxy answers a login, and refuses a request for want of a grant, by itself.
func TestPingLooksPastTheProxy(t *testing.T) {
	for name, refusal := range map[string]remoting.Status{"granted": remoting.OK, "not granted": remoting.NoPermission} {
		t.Run(name, func(t *testing.T) {
			var down atomic.Bool
			unlessDown := func(failure remoting.Status, healthy remoting.Command) answer {
				return func(request *remoting.Command) []byte {
					if down.Load() {
						return replying(remoting.Command{Code: int(failure)})(request)
					}
					return replying(healthy)(request)
				}
			}
			route := fmt.Appendf(nil, `{"brokerDatas":[{"brokerName":"b","brokerAddrs":{0:%q}}],"queueDatas":[{"brokerName":"b","perm":6,"writeQueueNums":1}]}`,
				strings.TrimPrefix(fake(t, map[remoting.Code]answer{
					remoting.GetMinOffset: unlessDown(cmp.Or(refusal, remoting.SystemError), remoting.Command{Code: int(refusal)}),
				}), "rocketmq://"))
			c := openDriver(t, testConfig(t, fake(t, map[remoting.Code]answer{
				remoting.GetCluster: replying(remoting.Command{Code: int(remoting.NotSupported)}),
				remoting.GetRoute:   unlessDown(remoting.NoSuchTopic, remoting.Command{Body: route}),
			})))
			_, err := c.topicFor(driver.Address{Topic: "t"}).find(t.Context())
			must(t, errors.Join(err, c.Ping(t.Context())))
			down.Store(true)
			wantError(t, c.Ping(t.Context()), driver.ErrUnavailable)
		})
	}
}

func TestSilentServerIsGivenUp(t *testing.T) {
	cfg := testConfig(t, fake(t, map[remoting.Code]answer{remoting.Unregister: raw("")}))
	s, err := remoting.Dial(t.Context(), &cfg, cfg.Hosts[0], remoting.Options{Timeout: time.Hour, Probe: hello, Heartbeat: 10 * time.Millisecond})
	must(t, err)
	defer func() { _ = s.Close() }()
	eventually(t, "the connection breaks", s.Broken)
}

func TestMalformedPages(t *testing.T) {
	bounds := []remoting.Field{remoting.Text("nextBeginOffset", "9"), remoting.Text("minOffset", "0"), remoting.Text("maxOffset", "9")}
	for name, reply := range map[string]remoting.Command{
		"no offsets":                    {},
		"a record cut short":            {Fields: bounds, Body: []byte("\x00\x00\x01\x00\xda\xa3\x20\xa7")},
		"an empty record":               {Fields: bounds, Body: make([]byte, 4)},
		"a record from before the pull": {Fields: bounds, Body: append([]byte("\x00\x00\x00\x5b\xda\xa3\x20\xa7"), make([]byte, 83)...)},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := readPage(&reply, 5, nil)
			wantError(t, err, remoting.ErrMalformed)
		})
	}
}
