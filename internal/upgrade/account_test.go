package upgrade

import (
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/internal/upgrade/peer"
)

const appUser, appPassword = "app", "app-password"

func TestSlowAccountProvisionedOnRabbit(t *testing.T) {
	testbroker.Slow(t)
	t.Parallel()
	node := testbroker.StartRabbit(t, testbroker.RabbitOptions{})
	_, err := node.Ctl(t.Context(), "add_user", appUser, appPassword)
	must(t, err)
	useProvisionedAccount(t, node.URL, func(plan []mq.Resource) {
		quoted := strings.Split(plan[len(plan)-1].Detail, "'")
		_, err := node.Ctl(t.Context(), "set_permissions", "-p", quoted[1], "--", quoted[3], quoted[5], quoted[7], quoted[9])
		must(t, err)
	})
}

func TestSlowAccountProvisionedOnRocket(t *testing.T) {
	testbroker.Slow(t)
	t.Parallel()
	cluster := testbroker.StartRocket(t, testbroker.RocketOptions{Version: "5.5.1", Brokers: []testbroker.BrokerOptions{{ACL: true, NoAutoCreate: true}}})
	createRocketUser(t, cluster.Brokers[0].Addr)
	useProvisionedAccount(t, as(t, cluster.URL, testbroker.User, testbroker.Password), func([]mq.Resource) {})
}

// useProvisionedAccount runs the present code with only what the first release's plan gave it.
func useProvisionedAccount(t *testing.T, adminURL string, grant func(plan []mq.Resource)) {
	appURL := as(t, adminURL, appUser, appPassword)
	shared, ordered := &service{T: t, url: appURL, topic: "orders"}, &service{T: t, url: appURL, topic: "ledger"}
	rejecting, watching, producer := shared.member(false), shared.member(false), shared.producer(time.Second)
	rejecting.Rejecting = true
	watching.Group, watching.Broadcast = "watchers", true
	deadLetters := peer.Member{Topic: mq.DeadLetterTopic(shared.topic, shared.group()), Group: "readers"}

	admin := start(t, released)
	admin.do("Open", adminURL)
	var plan []mq.Resource
	admin.ask("Provision", peer.Account{
		User: appUser, ProducerGroup: producer.Group, Topics: []string{shared.topic, ordered.topic},
		Members: []peer.Member{rejecting, watching, deadLetters, ordered.member(true)},
	}, &plan)
	grant(plan)

	app := shared.start(present)
	app.do("Subscribe", rejecting)
	app.do("Subscribe", deadLetters)
	app.do("JoinProducers", producer)
	shared.send(app, "Publish", message(""), delayed(message("")), message("", peer.RetryAfter, "200ms"), message("", peer.Reject, "no such order"))
	shared.send(app, "Transact", append(undecided(), message("", peer.Outcome, "commit"))...)
	shared.audit()

	app, watcher := shared.start(present), start(t, present)
	watcher.do("Open", appURL)
	watcher.do("Subscribe", watching)
	shared.processes = []*process{watcher}
	shared.send(app, "Publish", message(""))
	shared.audit()

	ordered.start(present).do("Subscribe", ordered.member(true))
	ordered.send(app, "Publish", slices.Concat([]mq.Message{message("key-0", peer.RetryAfter, "200ms")}, keyed(16))...)
	ordered.audit()
	ordered.auditOrder()
}

func as(t *testing.T, address, user, password string) string {
	u, err := url.Parse(address)
	must(t, err)
	u.User = url.UserPassword(user, password)
	return u.String()
}

// createRocketUser sends the one request for which mq has no call, in RocketMQ's JSON framing.
func createRocketUser(t *testing.T, broker string) {
	const createUser = 3001
	body := fmt.Appendf(nil, `{"username":%q,"password":%q,"userType":"Normal"}`, appUser, appPassword)
	signature := hmac.New(sha1.New, []byte(testbroker.Password))
	signature.Write(append([]byte(testbroker.User+appUser), body...)) // the fields in order of name
	header := fmt.Appendf(nil, `{"code":%d,"extFields":{"AccessKey":%q,"username":%q,"Signature":%q}}`,
		createUser, testbroker.User, appUser, base64.StdEncoding.EncodeToString(signature.Sum(nil)))

	conn, err := net.Dial("tcp", broker)
	must(t, err)
	defer conn.Close() //nolint:errcheck // the reply has been read
	lengths := [2]uint32{uint32(4 + len(header) + len(body)), uint32(len(header))}
	must(t, binary.Write(conn, binary.BigEndian, lengths))
	_, err = conn.Write(append(header, body...))
	must(t, err)
	must(t, binary.Read(conn, binary.BigEndian, &lengths))
	var reply struct {
		Code   int
		Remark string
	}
	if must(t, json.NewDecoder(conn).Decode(&reply)); reply.Code != 0 {
		t.Fatalf("creating a user: %+v", reply)
	}
}
