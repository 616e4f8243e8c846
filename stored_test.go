package mq

import (
	"encoding/json"
	"errors"
	"maps"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/mq/mq/driver"
)

// Messages wait in brokers across upgrades, so nothing that these tests spell out may change.

func TestStoredNames(t *testing.T) {
	for want, got := range map[driver.Address]driver.Address{
		{Topic: "orders.billing__mq_dead", Group: "readers"}: deadLettersOf(driver.Address{Topic: "orders", Group: "billing"}),
		{Topic: "shop__mq_tx", Group: "producers"}:           halvesOf("shop"),
		{Topic: "shop__mq_txnotes", Group: "producers"}:      noticesOf("shop"),
		{Topic: "shop__mq_dead_fa048b65cbf02dee343c"}:        {Topic: ParkedTopic("shop")},
	} {
		if got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestStoredDeadLetter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got := deadLetterHeaders(driver.Address{Topic: "orders", Group: "billing"}, 3, "no card")
		want := map[string]string{
			"mq-dead-topic": "orders", "mq-dead-group": "billing", "mq-dead-error": "no card",
			"mq-dead-attempts": "3", "mq-dead-at": "2000-01-01T00:00:00Z",
		}
		if !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		if read := *deadLetterIn(want); read != (DeadLetter{"orders", "billing", "no card", 3}) {
			t.Errorf("read back %v", read)
		}
	})
}

func TestStoredHalf(t *testing.T) {
	out := messageOf(&driver.Message{ID: "m", Headers: map[string]string{
		"mq-tx-topic": "orders", "mq-tx-due": "2030-01-02T03:04:05.006Z", headerTxKey: "k", "user": "kept",
	}})
	if out.To.Topic != "orders" || !out.DueAt.Equal(time.Date(2030, 1, 2, 3, 4, 5, 6e6, time.UTC)) ||
		!maps.Equal(out.Headers, map[string]string{"user": "kept"}) {
		t.Errorf("got %+v", out)
	}
	if headerTxKey != "mq-tx-key" || headerTxAdopted != "mq-tx-adopted" || lentKey != "key" ||
		headerTxHandover != "mq-tx-handover" || headerPass != "mq-pass" {
		t.Error("a header has been renamed")
	}
}

func TestStoredNotices(t *testing.T) {
	got, err := json.Marshal(notice{"m", true, []string{"d"}, []string{"r"}, []string{"c"}, []string{"a"}})
	if want := `{"from":"m","hello":true,"decided":["d"],"retired":["r"],"committed":["c"],"aborted":["a"]}`; err != nil || string(got) != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
	l := newLedger(&txProducer{})
	if err := l.inherit([]byte(`{"k":600}`)); err != nil || !l.retire("k") {
		t.Errorf("a hand-over was not taken in: %v", err)
	}
}

func TestLibraryHeadersFitTheReservedRoom(t *testing.T) {
	name := strings.Repeat("n", driver.MaxNameLength)
	dead := deadLetterHeaders(driver.Address{Topic: name, Group: name}, 1<<62, errorText(errors.New("\xff"+strings.Repeat("é", 5000))))
	if text := dead[headerDeadError]; !utf8.ValidString(text) || len(text) > maxDeadLetterError {
		t.Errorf("the error is stored as %d bytes, valid UTF-8: %v", len(text), utf8.ValidString(text))
	}
	worst := driver.Message{Headers: with(dead, map[string]string{
		headerTxKey: NewID(), headerTxTopic: name, headerTxDue: formatTime(time.Unix(1<<31, 1)), headerPass: NewID(),
		headerTxAdopted: lentKey,
	})}
	if worst.Size() > reservedSize {
		t.Errorf("they take %d bytes of %d", worst.Size(), reservedSize)
	}
}
