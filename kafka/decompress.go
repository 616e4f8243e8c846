package kafka

import (
	"errors"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	decompressor = kgo.DefaultDecompressor()

	errBudgetSpent = errors.New("the fetch has expanded enough")
)

// fetchBudget bounds what a fetch expands to, since a broker counts only compressed bytes.
// The batches past it are left for the next fetch.
type fetchBudget struct {
	limit, compressed, expanded int
}

// begin returns how much to ask a broker for, so as to get about want bytes if they are
// compressed like the last.
func (b *fetchBudget) begin(want int) int32 {
	ratio := max(b.expanded/max(b.compressed, 1), 1)
	*b = fetchBudget{limit: 2 * want}
	return int32(max(want/ratio, 1))
}

// Decompress always takes a fetch's first batch.
func (b *fetchBudget) Decompress(batch []byte, codec kgo.CompressionCodecType) ([]byte, error) {
	if b.expanded >= b.limit {
		return nil, errBudgetSpent
	}
	records, err := decompressor.Decompress(batch, codec)
	b.compressed, b.expanded = b.compressed+len(batch), b.expanded+len(records)
	return records, err
}
