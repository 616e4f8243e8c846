package wire

import (
	"encoding/binary"
	"iter"
)

// Table is an AMQP field table as it is encoded, without its length.
type Table string

// Kind is a field's type, by the letter that RabbitMQ gives it.
type Kind byte

// The kinds that are not integers. See [Field.Int] for those.
const (
	Bool    Kind = 't'
	Float32 Kind = 'f'
	Float64 Kind = 'd'
	Decimal Kind = 'D' // a scale of one byte, and a 32-bit integer
	Time    Kind = 'T'
	String  Kind = 'S'
	Bytes   Kind = 'x'
	Array   Kind = 'A'
	Nested  Kind = 'F'
	Void    Kind = 'V'
)

// Field is one value of a table or an array.
type Field struct {
	Kind Kind
	// Data is the encoded value, without its length.
	Data string
}

// All yields the names and values, as far as they can be read.
func (t Table) All() iter.Seq2[string, Field] {
	return func(yield func(string, Field) bool) {
		for rest := t; rest != ""; {
			name, field, ok := rest.next()
			if !ok || !yield(name, field) {
				return
			}
		}
	}
}

// next is apart from All, where inlining would put the cursor on the heap.
func (t *Table) next() (name string, field Field, ok bool) {
	c := cursor[string]{rest: string(*t)}
	name = c.short()
	field, ok = readField(&c)
	*t = Table(c.rest)
	return name, field, ok
}

// Elements yields the values of an [Array], as far as they can be read.
func (f Field) Elements() iter.Seq[Field] {
	return func(yield func(Field) bool) {
		for c := (cursor[string]{rest: f.Data}); c.rest != ""; {
			if field, ok := readField(&c); !ok || !yield(field) {
				return
			}
		}
	}
}

// Bits returns a value of fixed size as an unsigned number.
func (f Field) Bits() uint64 {
	c := cursor[string]{rest: f.Data}
	return c.uint(uint64(len(f.Data)))
}

// Int returns the value of an integer of any width.
func (f Field) Int() (n int64, ok bool) {
	switch f.Kind {
	case 'B', 'u', 'i':
		return int64(f.Bits()), true
	case 'b', 's', 'I', 'l', 'L':
		unused := 64 - 8*len(f.Data)
		return int64(f.Bits()<<unused) >> unused, true
	default:
		return 0, false
	}
}

func readField(c *cursor[string]) (f Field, ok bool) {
	switch f.Kind = Kind(c.uint(1)); f.Kind {
	case Void:
	case Bool, 'b', 'B':
		f.Data = c.take(1)
	case 's', 'u':
		f.Data = c.take(2)
	case Float32, 'I', 'i':
		f.Data = c.take(4)
	case Decimal:
		f.Data = c.take(5)
	case Float64, Time, 'l', 'L':
		f.Data = c.take(8)
	case String, Bytes, Array, Nested:
		f.Data = c.long()
	default:
		return f, false
	}
	return f, !c.overrun
}

// AppendField adds a [String], [Bytes], [Array] or [Nested] to an encoded
// table. The name has at most 255 bytes.
func AppendField(table []byte, name string, kind Kind, data string) []byte {
	return appendLong(append(appendShort(table, name), byte(kind)), data)
}

// AppendInt adds a 64-bit integer to an encoded table.
func AppendInt(table []byte, name string, n int64) []byte {
	return binary.BigEndian.AppendUint64(append(appendShort(table, name), 'l'), uint64(n))
}
