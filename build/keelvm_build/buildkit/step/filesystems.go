package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/client/llb"
	gateway "github.com/moby/buildkit/frontend/gateway/client"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver/pb"
	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	known     = "/disk/filesystems/"
	snapshots = "/disk/buildkit/runc-overlayfs/snapshots/snapshots/"
	blobs     = "/disk/buildkit/runc-overlayfs/content/blobs/sha256/"
)

// A filesystem is an output of the operation with that digest. Ops has all that lead to it.
type filesystem struct {
	Ops    [][]byte
	Digest string
	Index  int64
}

func (f filesystem) definition() *llb.Definition {
	end, _ := (&pb.Op{Inputs: []*pb.Input{{Digest: f.Digest, Index: f.Index}}}).Marshal()
	return &llb.Definition{Def: append(slices.Clone(f.Ops), end)}
}

type graph struct{ ops [][]byte }

func (g *graph) add(op *pb.Op) (filesystem, error) {
	data, err := op.Marshal()
	g.ops = append(g.ops, data)
	return filesystem{g.ops, digestOf(data), 0}, err
}

func (g *graph) load(name string) (filesystem, error) {
	var found filesystem
	err := readJSON(known+name, &found)
	for _, data := range found.Ops {
		if !slices.ContainsFunc(g.ops, func(op []byte) bool { return slices.Equal(op, data) }) {
			g.ops = append(g.ops, data)
		}
	}
	return found, err
}

type builder struct {
	daemon  *client.Client
	session []session.Attachable
}

// adopt makes a folder one of buildkitd's filesystems without copying it. It is mounted over a
// layer that has only a mark, whose blob then stands for the whole folder.
func (b builder) adopt(ctx context.Context, name, folder string) ([]string, error) {
	mark := ".keelvm-" + name
	made, err := llb.Scratch().File(llb.Mkfile(mark, 0o600, nil)).Marshal(ctx)
	if err != nil {
		return nil, err
	}
	layers, err := b.export(ctx, name, filesystem{made.Def[:1], digestOf(made.Def[0]), 0})
	if err != nil {
		return nil, err
	}
	found, _ := filepath.Glob(snapshots + "*/fs/" + mark)
	if len(found) != 1 {
		return nil, errors.New("buildkitd's layer for an input cannot be found")
	}
	return layers, syscall.Mount(folder, filepath.Dir(found[0]), "", syscall.MS_BIND, "")
}

// run makes the filesystems in one job, since buildkitd would run the step again for each.
func (b builder) run(ctx context.Context, outputs map[string]filesystem) error {
	statuses, printed := make(chan *client.SolveStatus), make(chan struct{})
	go func() {
		defer close(printed)
		for status := range statuses {
			for _, log := range status.Logs {
				os.Stderr.Write(log.Data)
			}
		}
	}()
	evaluate := func(ctx context.Context, job gateway.Client) (*gateway.Result, error) {
		for _, output := range outputs {
			asked := gateway.SolveRequest{Definition: output.definition().ToPB(), Evaluate: true}
			if _, err := job.Solve(ctx, asked); err != nil {
				return nil, err
			}
		}
		return gateway.NewResult(), nil
	}
	_, err := b.daemon.Build(ctx, b.options(), "", evaluate, statuses)
	<-printed
	return err
}

func (b builder) options(exports ...client.ExportEntry) client.SolveOpt {
	return client.SolveOpt{
		Exports:             exports,
		Session:             b.session,
		AllowedEntitlements: []string{"network.host", "security.insecure"}, // The VM confines it.
	}
}

// export gives a filesystem its name, and returns its layers.
func (b builder) export(ctx context.Context, name string, wanted filesystem) ([]string, error) {
	attributes := map[string]string{"compression": "uncompressed"}
	options := b.options(client.ExportEntry{Type: client.ExporterImage, Attrs: attributes})
	answer, err := b.daemon.Solve(ctx, wanted.definition(), options, nil)
	if err != nil {
		return nil, err
	}
	var manifest oci.Manifest
	image := digest.Digest(answer.ExporterResponse["containerimage.digest"])
	if err := readJSON(blobs+image.Encoded(), &manifest); err != nil {
		return nil, err
	}
	layers := []string{}
	for _, layer := range manifest.Layers {
		layers = append(layers, layer.Digest.Encoded())
	}
	data, _ := json.Marshal(wanted)
	return layers, os.WriteFile(known+name, data, 0o600)
}

func digestOf(op []byte) string {
	return digest.FromBytes(op).String()
}

func readJSON(path string, into any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}
