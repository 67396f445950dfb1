// Command step has buildkitd run one step of a Dockerfile, inside the builder's VM.
//
// The request is JSON on stdin. The step's output goes to stderr. On stdout goes JSON with the
// layers of each filesystem that it has used or made, as digests of buildkitd's blobs.
//
// A filesystem has a name, under which a later step in this VM can take it as an input.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/session/secrets/secretsprovider"
	"github.com/moby/buildkit/solver/pb"
)

type request struct {
	Folders map[string]string // Filesystems that are new to this VM, by their names.
	Ops     [][]byte
	Inputs  []string
	Output  string
	Caches  map[string]cache
	Secrets map[string][]byte
}

// A cache mount is run as a filesystem that the step changes, so that the host can keep it.
type cache struct {
	Before string // Empty if it is new.
	After  string
}

func main() {
	var asked request
	err := json.NewDecoder(os.Stdin).Decode(&asked)
	if err == nil {
		err = run(context.Background(), asked)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, asked request) error {
	daemon, err := client.New(ctx, "")
	if err != nil {
		return err
	}
	b := builder{daemon, []session.Attachable{secretsprovider.FromMap(asked.Secrets)}}
	layers := map[string][]string{}
	for name, folder := range asked.Folders {
		if layers[name], err = b.adopt(ctx, name, folder); err != nil {
			return err
		}
	}
	outputs, err := connect(asked)
	if err != nil {
		return err
	}
	if err := b.run(ctx, outputs); err != nil {
		return err
	}
	for name, output := range outputs {
		if layers[name], err = b.export(ctx, name, output); err != nil {
			return err
		}
	}
	return json.NewEncoder(os.Stdout).Encode(layers)
}

// connect puts the step's operations on top of its inputs, and returns what they make.
func connect(asked request) (map[string]filesystem, error) {
	var all graph
	var last filesystem
	moved := map[string]filesystem{} // By the digests that the operations had.
	indexes := map[string]int64{asked.Output: 0}
	for _, data := range asked.Ops {
		op := &pb.Op{}
		err := op.UnmarshalVT(data)
		if err != nil {
			return nil, err
		}
		if text, ok := strings.CutPrefix(op.GetSource().GetIdentifier(), "input://"); ok {
			number, _ := strconv.Atoi(text)
			if moved[digestOf(data)], err = all.load(asked.Inputs[number]); err != nil {
				return nil, err
			}
			continue
		}
		for _, input := range op.Inputs {
			from := moved[input.Digest]
			input.Digest, input.Index = from.Digest, input.Index+from.Index
		}
		for _, mount := range op.GetExec().GetMounts() {
			mount.ContentCache = pb.MountContentCache_OFF // It would read all of the files.
			if mount.MountType != pb.MountType_CACHE {
				continue
			}
			kept := asked.Caches[mount.CacheOpt.ID]
			mount.MountType, mount.CacheOpt = pb.MountType_BIND, nil
			if !mount.Readonly {
				mount.Output = slices.Max(slices.Collect(maps.Values(indexes))) + 1
				indexes[kept.After] = mount.Output
			}
			if kept.Before != "" {
				before, err := all.load(kept.Before)
				if err != nil {
					return nil, err
				}
				if mount.Input < 0 {
					mount.Input = int64(len(op.Inputs))
					op.Inputs = append(op.Inputs, &pb.Input{})
				}
				op.Inputs[mount.Input] = &pb.Input{Digest: before.Digest, Index: before.Index}
			}
		}
		if last, err = all.add(op); err != nil {
			return nil, err
		}
		moved[digestOf(data)] = last
	}
	outputs := map[string]filesystem{}
	for name, index := range indexes {
		outputs[name] = filesystem{all.ops, last.Digest, index}
	}
	return outputs, nil
}
