package api

import (
	"math/bits"
	"sync"

	"google.golang.org/grpc/experimental"
)

func init() { experimental.SetDefaultBufferPool(&bufferPool{}) }

// bufferPool has buffers of each power of two. gRPC's own clears each before it is filled, which is a twentieth of a transfer.
type bufferPool [bits.UintSize]sync.Pool

func (p *bufferPool) Get(length int) *[]byte {
	class := bits.Len(uint(max(length, 256) - 1))
	buffer, ok := p[class].Get().(*[]byte)
	if !ok {
		buffer = new(make([]byte, 1<<class))
	}
	*buffer = (*buffer)[:length]
	return buffer
}

func (p *bufferPool) Put(buffer *[]byte) {
	if size := uint(cap(*buffer)); size > 0 {
		p[bits.Len(size)-1].Put(buffer)
	}
}
