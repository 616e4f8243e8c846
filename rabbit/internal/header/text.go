package header

import (
	"encoding/base64"
	"encoding/json"
	"math"
	"math/big"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/mq/mq/rabbit/internal/wire"
)

// maxDepth is how far tables and arrays are followed. Deeper ones become base64.
const maxDepth = 32

// text renders a header of any type as valid UTF-8.
func text(f wire.Field) string {
	if n, ok := f.Int(); ok {
		return strconv.FormatInt(n, 10)
	}
	switch f.Kind {
	case wire.Bool:
		return strconv.FormatBool(f.Bits() != 0)
	case wire.Float32:
		return formatFloat(float64(math.Float32frombits(uint32(f.Bits()))), 32)
	case wire.Float64:
		return formatFloat(math.Float64frombits(f.Bits()), 64)
	case wire.Decimal:
		scale := int64(f.Data[0])
		divisor := new(big.Int).Exp(big.NewInt(10), big.NewInt(scale), nil)
		return new(big.Rat).SetFrac(big.NewInt(int64(int32(f.Bits()))), divisor).FloatString(int(scale))
	case wire.Time:
		return time.Unix(int64(f.Bits()), 0).UTC().Format(time.RFC3339)
	case wire.Array, wire.Nested:
		return string(appendJSON(nil, f, 0))
	default:
		return textOrBase64(f.Data)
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

func appendJSON(b []byte, f wire.Field, depth int) []byte {
	switch {
	case f.Kind == wire.Void:
		return append(b, "null"...)
	case (f.Kind == wire.Array || f.Kind == wire.Nested) && depth >= maxDepth:
		return appendQuoted(b, base64.StdEncoding.EncodeToString([]byte(f.Data)))
	case f.Kind == wire.Array:
		b = append(b, '[')
		for element := range f.Elements() {
			b = append(appendJSON(b, element, depth+1), ',')
		}
		return closeWith(b, ']')
	case f.Kind == wire.Nested:
		b = append(b, '{')
		for name, value := range wire.Table(f.Data).All() {
			b = append(appendQuoted(b, valid(name)), ':')
			b = append(appendJSON(b, value, depth+1), ',')
		}
		return closeWith(b, '}')
	}
	scalar := text(f)
	if f.Kind == wire.String || f.Kind == wire.Bytes || !json.Valid([]byte(scalar)) { // as times and NaN are not
		return appendQuoted(b, scalar)
	}
	return append(b, scalar...)
}

func closeWith(b []byte, bracket byte) []byte {
	if last := len(b) - 1; b[last] == ',' {
		b = b[:last]
	}
	return append(b, bracket)
}

func appendQuoted(b []byte, s string) []byte {
	quoted, _ := json.Marshal(s) // a string cannot fail
	return append(b, quoted...)
}
