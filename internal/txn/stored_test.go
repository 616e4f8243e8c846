package txn

import (
	"encoding/json"
	"maps"
	"testing"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
)

// Halves and notices wait in brokers across upgrades, so nothing here may change.

func TestStoredHalf(t *testing.T) {
	out := messageOf(&driver.Message{ID: "m", Headers: map[string]string{
		"mq-tx-topic": "orders", "mq-tx-due": "2030-01-02T03:04:05.006Z", stored.TxKey: "k", "user": "kept",
	}})
	if out.To.Topic != "orders" || !out.DueAt.Equal(time.Date(2030, 1, 2, 3, 4, 5, 6e6, time.UTC)) ||
		!maps.Equal(out.Headers, map[string]string{"user": "kept"}) {
		t.Errorf("got %+v", out)
	}
	if stored.TxKey != "mq-tx-key" || stored.TxAdopted != "mq-tx-adopted" || stored.LentKey != "key" ||
		stored.TxHandover != "mq-tx-handover" || stored.Pass != "mq-pass" {
		t.Error("a header has been renamed")
	}
}

func TestStoredNotices(t *testing.T) {
	got, err := json.Marshal(notice{"m", true, []string{"d"}, []string{"r"}, []string{"c"}, []string{"a"}})
	if want := `{"from":"m","hello":true,"decided":["d"],"retired":["r"],"committed":["c"],"aborted":["a"]}`; err != nil || string(got) != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
	l := newDecisionSet(&Producer{})
	if err := l.inherit([]byte(`{"k":600}`)); err != nil || !l.retire(halfID{key: "k"}) {
		t.Errorf("a hand-over was not taken in: %v", err)
	}
}
