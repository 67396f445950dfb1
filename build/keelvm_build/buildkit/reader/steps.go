package main

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/solver/pb"
	"github.com/opencontainers/go-digest"
)

// An input is a filesystem that a step reads. One of its fields is set.
type input struct {
	Image   string `json:"image,omitempty"`
	Step    *int   `json:"step,omitempty"`    // The number of an earlier one.
	Context string `json:"context,omitempty"` // The name of a tar in the scratch folder.
}

// A step is one instruction that changes files. It can run without the others, given its inputs.
type step struct {
	Name string `json:"name"`
	Line int32  `json:"line"`
	// BuildKit's operations, each after those that it takes from. The source "input://N" stands
	// for an input, so they are the same in any Dockerfile that has this instruction.
	Ops       [][]byte        `json:"ops"`
	Inputs    []input         `json:"inputs,omitempty"`
	Caches    []string        `json:"caches,omitempty"`
	Secrets   map[string]bool `json:"secrets,omitempty"`   // Whether each is required.
	Downloads bool            `json:"downloads,omitempty"` // It has an ADD of a URL.
	Volatile  bool            `json:"volatile,omitempty"`  // And that has no checksum.
}

type splitter struct {
	definition *pb.Definition
	ops        map[string]*pb.Op
	files      *buildContext
	steps      []step
	numbers    map[string]int
}

// split cuts BuildKit's graph into steps. Those of one stage come in a row, after all that they
// take from. It also returns what the image is.
func split(definition *pb.Definition, files *buildContext) ([]step, *input, error) {
	s := splitter{definition, map[string]*pb.Op{}, files, nil, map[string]int{}}
	var last *pb.Op
	for _, data := range definition.Def {
		last = &pb.Op{}
		if err := last.UnmarshalVT(data); err != nil {
			return nil, nil, err
		}
		s.ops[digest.FromBytes(data).String()] = last
	}
	if last == nil {
		return nil, nil, nil
	}
	result, err := s.add(last.Inputs[0].Digest)
	return s.steps, &result, err
}

// isStep is false for what only prepares an instruction: a download, a heredoc, a linked copy.
func (s *splitter) isStep(id string) bool {
	op := s.ops[id]
	if file := op.GetFile(); file != nil {
		return file.Actions[0].Input >= 0 && int(file.Actions[0].Input) < len(op.Inputs)
	}
	return op.GetSource() == nil || s.image(id) != ""
}

func (s *splitter) image(id string) string {
	if name, ok := strings.CutPrefix(s.ops[id].GetSource().GetIdentifier(), "docker-image://"); ok {
		return shortName(name)
	}
	return ""
}

func (s *splitter) add(id string) (input, error) {
	if name := s.image(id); name != "" {
		return input{Image: name}, nil
	}
	if _, isKnown := s.numbers[id]; !isKnown {
		own := step{Secrets: map[string]bool{}}
		if _, err := s.copyOp(id, &own); err != nil {
			return input{}, err
		}
		s.numbers[id] = len(s.steps)
		s.steps = append(s.steps, own)
	}
	number := s.numbers[id]
	return input{Step: &number}, nil
}

// copyOp adds an operation to a step, with those that prepare it. It returns its new digest.
func (s *splitter) copyOp(id string, into *step) (string, error) {
	op := s.ops[id].CloneVT()
	s.describe(id, into)
	if err := inspect(op, into); err != nil {
		return "", fmt.Errorf("line %d: %w", into.Line, err)
	}
	// The first input is the stage so far. It goes last, so that its steps end up next to this one.
	for number, from := range slices.Backward(op.Inputs) {
		var found input
		var err error
		switch {
		case strings.HasPrefix(s.ops[from.Digest].GetSource().GetIdentifier(), "local://"):
			found.Context, err = s.files.pack(pathsRead(op, int64(number)))
		case s.isStep(from.Digest):
			found, err = s.add(from.Digest)
		default:
			if from.Digest, err = s.copyOp(from.Digest, into); err != nil {
				return "", err
			}
			continue
		}
		if err != nil {
			return "", err
		}
		source := &pb.SourceOp{Identifier: fmt.Sprint("input://", len(into.Inputs))}
		into.Inputs = append(into.Inputs, found)
		from.Index = 0
		if from.Digest, err = into.append(&pb.Op{Op: &pb.Op_Source{Source: source}}); err != nil {
			return "", err
		}
	}
	return into.append(op)
}

func (s *splitter) describe(id string, into *step) {
	if places := s.definition.GetSource().GetLocations()[id].GetLocations(); into.Line == 0 {
		if len(places) > 0 && len(places[0].Ranges) > 0 {
			into.Line = places[0].Ranges[0].Start.Line
		}
	}
	if into.Name == "" {
		into.Name = s.definition.Metadata[id].GetDescription()["llb.customname"]
	}
}

func (into *step) append(op *pb.Op) (string, error) {
	data, err := op.Marshal()
	into.Ops = append(into.Ops, data)
	return digest.FromBytes(data).String(), err
}

// inspect notes what an operation needs from the host, and refuses what it cannot have.
func inspect(op *pb.Op, into *step) error {
	if source := op.GetSource(); source != nil {
		into.Downloads = true
		checksum := source.Attrs[pb.AttrHTTPChecksum] + source.Attrs[pb.AttrGitChecksum]
		into.Volatile = into.Volatile || checksum == ""
		if source.Attrs[pb.AttrMountSSHSock] != "" {
			return fmt.Errorf("a build has no ssh agent, so ADD takes a git URL only by https")
		}
	}
	exec := op.GetExec()
	if len(exec.GetCdiDevices()) > 0 {
		return fmt.Errorf("a build's VM has no devices for RUN --device")
	}
	for _, secret := range exec.GetSecretenv() {
		into.Secrets[secret.ID] = into.Secrets[secret.ID] || !secret.Optional
	}
	for _, mount := range exec.GetMounts() {
		switch mount.MountType {
		case pb.MountType_SSH:
			return fmt.Errorf("a build has no ssh agent for RUN --mount=type=ssh")
		case pb.MountType_SECRET:
			id := mount.SecretOpt.ID
			into.Secrets[id] = into.Secrets[id] || !mount.SecretOpt.Optional
		case pb.MountType_CACHE:
			into.Caches = append(into.Caches, mount.CacheOpt.ID)
		}
	}
	return nil
}

// pathsRead is what an operation reads of one of its inputs. Each may have wildcards.
func pathsRead(op *pb.Op, number int64) []string {
	var paths []string
	for _, mount := range op.GetExec().GetMounts() {
		if mount.Input == number {
			paths = append(paths, mount.Selector)
		}
	}
	for _, action := range op.GetFile().GetActions() {
		if copied := action.GetCopy(); copied != nil && action.SecondaryInput == number {
			if len(copied.IncludePatterns) == 0 {
				paths = append(paths, copied.Src)
			}
			for _, pattern := range copied.IncludePatterns { // From COPY --parents.
				if before, _, ok := strings.Cut(pattern, "**"); ok {
					pattern = path.Dir(before)
				}
				paths = append(paths, path.Join(copied.Src, pattern))
			}
		}
	}
	return paths
}
