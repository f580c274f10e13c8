package output_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/runtime/guest/output"
)

func TestALogGivesBackItsTwoEndsExactly(t *testing.T) {
	const head, tail = 7, 23
	for seed := range uint64(200) {
		r, log := rand.New(rand.NewPCG(seed, 0)), output.NewLog(head, tail)
		var all []byte
		for range 12 {
			chunk := make([]byte, r.IntN(1+int(seed%40)))
			for i := range chunk {
				chunk[i] = byte(r.Uint32())
			}
			log.Append(chunk)
			all = append(all, chunk...)
			kept := 0
			for at := uint64(0); at < log.Size(); {
				span := log.Read(at, 1+r.IntN(30))
				require.Equal(t, all[span.GetOffset():span.End()], span.GetData())
				kept, at = kept+len(span.GetData()), span.End()
			}
			require.Equal(t, min(len(all), head+tail), kept)
			require.LessOrEqual(t, log.Held(), 8+tail)
		}
	}
}
