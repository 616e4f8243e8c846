package stored

import (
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
		{Topic: "orders.billing__mq_dead", Group: "readers"}: DeadLetters(driver.Address{Topic: "orders", Group: "billing"}),
		{Topic: "shop__mq_tx", Group: "producers"}:           Halves("shop"),
		{Topic: "shop__mq_txnotes", Group: "producers"}:      Notices("shop"),
		{Topic: "shop__mq_dead_fa048b65cbf02dee343c"}:        {Topic: DeadLetters(Halves("shop")).Topic},
	} {
		if got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestStoredDeadLetter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got := DeadLetterOf(driver.Message{Attempts: 3}, driver.Address{Topic: "orders", Group: "billing"}, "no card").Headers
		want := map[string]string{
			"mq-dead-topic": "orders", "mq-dead-group": "billing", "mq-dead-error": "no card",
			"mq-dead-attempts": "3", "mq-dead-at": "2000-01-01T00:00:00Z", "mq-dead-nonce": got[DeadNonce],
		}
		if !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestLibraryHeadersFitTheReservedRoom(t *testing.T) {
	name := strings.Repeat("n", driver.MaxNameLength)
	dead := DeadLetterOf(driver.Message{Attempts: 1 << 62}, driver.Address{Topic: name, Group: name}, ErrorText(errors.New("\xff"+strings.Repeat("é", 5000)))).Headers
	if text := dead[DeadError]; !utf8.ValidString(text) || len(text) > maxErrorText {
		t.Errorf("the error is stored as %d bytes, valid UTF-8: %v", len(text), utf8.ValidString(text))
	}
	worst := driver.Message{Headers: With(dead, map[string]string{
		TxKey: NewID(), TxTopic: name, TxDue: FormatTime(time.Unix(1<<31, 1)), Pass: NewID(),
		TxAdopted: LentKey, Expires: FormatTime(time.Unix(1<<31, 1)),
	})}
	if worst.Size() > ReservedSize {
		t.Errorf("they take %d bytes of %d", worst.Size(), ReservedSize)
	}
}

func TestIDsUseEveryHexDigitInEveryPlace(t *testing.T) {
	var seen [32]map[byte]bool
	for i := range seen {
		seen[i] = map[byte]bool{}
	}
	for range 2000 {
		id := NewID()
		if strings.Trim(id, "0123456789abcdef") != "" || len(id) != len(seen) {
			t.Fatalf("got %q", id)
		}
		for i := range seen {
			seen[i][id[i]] = true
		}
	}
	for i, digits := range seen {
		if len(digits) != 16 {
			t.Errorf("place %d had %d digits", i, len(digits))
		}
	}
}
