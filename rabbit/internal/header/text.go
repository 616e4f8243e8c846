package header

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"reflect"
	"strconv"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
)

// text renders a header of any type as valid UTF-8.
func text(value any) string {
	switch v := value.(type) {
	case nil:
		return ""
	case string:
		return textOrBase64(v)
	case []byte:
		return textOrBase64(string(v))
	case float32:
		return formatFloat(float64(v), 32)
	case float64:
		return formatFloat(v, 64)
	case amqp.Decimal:
		divisor := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(v.Scale)), nil)
		return new(big.Rat).SetFrac(big.NewInt(int64(v.Value)), divisor).FloatString(int(v.Scale))
	case time.Time:
		return v.UTC().Format(time.RFC3339)
	case []any, amqp.Table:
		encoded, _ := json.Marshal(forJSON(v)) // which leaves nothing that could fail
		return string(encoded)
	default:
		return fmt.Sprint(v)
	}
}

func textOrBase64(s string) string {
	if utf8.ValidString(s) {
		return s
	}
	return base64.StdEncoding.EncodeToString([]byte(s))
}

// formatFloat writes numbers as JavaScript does, whose clients send many integers as floats.
func formatFloat(f float64, bits int) string {
	if size := math.Abs(f); size != 0 && (size < 1e-6 || size >= 1e21) {
		return strconv.FormatFloat(f, 'g', -1, bits)
	}
	return strconv.FormatFloat(f, 'f', -1, bits)
}

func forJSON(value any) any {
	switch v := value.(type) {
	case nil:
		return nil
	case string, []byte:
		return text(v)
	case []any:
		elements := make([]any, len(v))
		for i := range v {
			elements[i] = forJSON(v[i])
		}
		return elements
	case amqp.Table:
		fields := make(map[string]any, len(v))
		for name := range v {
			fields[valid(name)] = forJSON(v[name])
		}
		return fields
	}
	if scalar := []byte(text(value)); json.Valid(scalar) { // as times and NaN are not
		return json.RawMessage(scalar)
	}
	return text(value)
}

// integer returns the value of an integer of any width.
func integer(value any) (n int64, ok bool) {
	switch v := reflect.ValueOf(value); {
	case v.CanInt():
		return v.Int(), true
	case v.CanUint():
		return int64(v.Uint()), true
	}
	return 0, false
}
