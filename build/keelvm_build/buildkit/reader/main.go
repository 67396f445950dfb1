// Command reader reads Dockerfiles, their contexts and compose files with Docker's own code.
//
// It runs on the host, so it only parses: it runs nothing that a file says, and has no use for a
// network. Its argument is "dockerfile" or "compose". The request is JSON on stdin, and so is the
// answer on stdout. A file that is refused gets exit code 1, with the reason on stderr.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime/metrics"
	"time"
)

// A few lines that each double a variable could otherwise take all of the host's memory.
const maxMemory = 1 << 30

func main() {
	go limitMemory()
	switch os.Args[len(os.Args)-1] {
	case "dockerfile":
		answer(plan)
	case "compose":
		answer(readCompose)
	default:
		fail(errors.New("usage: reader dockerfile|compose"))
	}
}

func answer[Request, Answer any](work func(Request) (Answer, error)) {
	var request Request
	if err := json.NewDecoder(os.Stdin).Decode(&request); err != nil {
		fail(err)
	}
	result, err := work(request)
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(result)
	}
	if err != nil {
		fail(err)
	}
}

func limitMemory() {
	sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	for range time.Tick(5 * time.Millisecond) {
		if metrics.Read(sample); sample[0].Value.Uint64() > maxMemory {
			fail(errors.New("reading it takes more than 1 GiB of memory"))
		}
	}
}

func fail(err error) {
	fmt.Fprintf(os.Stderr, "%.2000s\n", err)
	os.Exit(1)
}
