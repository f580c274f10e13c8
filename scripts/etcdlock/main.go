// Command etcdlock is the benchmark's client of etcd. For each line on stdin it takes
// and releases a lock at the endpoints in its arguments, and then prints a line.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"
)

// tryTime is short because a follower drops a request that it has passed to a dead leader, and would let it time out after 7 s.
const tryTime = 100 * time.Millisecond

func main() {
	client, err := clientv3.New(clientv3.Config{Endpoints: os.Args[1:], Logger: zap.NewNop()})
	if err != nil {
		log.Fatal(err)
	}
	session, err := concurrency.NewSession(client)
	if err != nil {
		log.Fatal(err)
	}
	mutex := concurrency.NewMutex(session, "/lock")
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); fmt.Println("done") {
		insist(mutex.Lock)
		insist(mutex.Unlock)
	}
}

func insist(call func(context.Context) error) {
	for done := false; !done; {
		ctx, cancel := context.WithTimeout(context.Background(), tryTime)
		done = call(ctx) == nil
		cancel()
	}
}
