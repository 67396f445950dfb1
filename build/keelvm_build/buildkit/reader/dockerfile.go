package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"

	"github.com/distribution/reference"
	"github.com/moby/buildkit/client/llb"
	"github.com/moby/buildkit/client/llb/sourceresolver"
	"github.com/moby/buildkit/frontend/dockerfile/dockerfile2llb"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerui"
	"github.com/moby/buildkit/solver/pb"
	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

var dockersSyntax = regexp.MustCompile(`^(docker\.io/)?docker/dockerfile(-upstream)?([:@]|$)`)

type planRequest struct {
	Text      string
	Arguments map[string]string
	Target    string
	Arch      string
	Context   string                     // A folder.
	Ignore    string                     // The text of its .dockerignore.
	Scratch   string                     // Where the parts of the context are written.
	Images    map[string]json.RawMessage // The settings of those that are known, by their names.
}

type planAnswer struct {
	// If the Dockerfile takes from images that are not known, there is only this: each one's
	// architecture by its name. The caller asks again, since an ONBUILD in one may name more.
	Missing  map[string]string `json:"missing,omitempty"`
	Steps    []step            `json:"steps,omitempty"`
	Result   *input            `json:"result,omitempty"` // None for a stage that has no files.
	Settings any               `json:"settings,omitempty"`
}

func plan(request planRequest) (planAnswer, error) {
	ctx, text := context.Background(), []byte(request.Text)
	if syntax, _, at, ok := parser.DetectSyntax(text); ok && !dockersSyntax.MatchString(syntax) {
		err := fmt.Errorf("keelvm has only Docker's own syntax, and not %s", syntax)
		return planAnswer{}, withLine(parser.WithLocation(err, at))
	}
	platform := oci.Platform{OS: "linux", Architecture: request.Arch}
	images := &resolver{request: request, missing: map[string]string{}}
	caps := pb.Caps.CapSet(pb.Caps.All())
	result, err := dockerfile2llb.Dockerfile2LLB(ctx, text, dockerfile2llb.ConvertOpt{
		Config: dockerui.Config{
			BuildArgs:      request.Arguments,
			Target:         request.Target,
			BuildPlatforms: []oci.Platform{platform},
		},
		SourceMap:      llb.NewSourceMap(nil, "Dockerfile", "Dockerfile", text),
		TargetPlatform: &platform,
		MetaResolver:   images,
		LLBCaps:        &caps,
	})
	if len(images.missing) > 0 {
		return planAnswer{Missing: images.missing}, nil
	}
	if err != nil {
		return planAnswer{}, withLine(err)
	}
	definition, err := result.State.Marshal(ctx)
	if err != nil {
		return planAnswer{}, err
	}
	files, err := openContext(request)
	if err != nil {
		return planAnswer{}, err
	}
	steps, last, err := split(definition.ToPB(), files)
	return planAnswer{Steps: steps, Result: last, Settings: result.Image.Config}, err
}

func withLine(err error) error {
	var located *parser.LocationError
	if errors.As(err, &located) && len(located.Locations) > 0 && len(located.Locations[0]) > 0 {
		return fmt.Errorf("line %d: %w", max(1, located.Locations[0][0].Start.Line), err)
	}
	return err
}

type resolver struct {
	sync.Mutex
	request planRequest
	missing map[string]string
}

func (r *resolver) ResolveImageConfig(
	_ context.Context, name string, options sourceresolver.Opt,
) (string, digest.Digest, []byte, error) {
	platform := options.ImageOpt.Platform
	arch := strings.TrimPrefix(platform.OS+"/"+platform.Architecture, "linux/")
	settings, isKnown := r.request.Images[shortName(name)]
	if !isKnown || arch != r.request.Arch {
		r.Lock()
		defer r.Unlock()
		if r.missing[shortName(name)] == "" || arch != r.request.Arch {
			r.missing[shortName(name)] = arch
		}
		return "", "", nil, errors.New("it is not known yet")
	}
	config, err := json.Marshal(map[string]any{
		"os":           "linux",
		"architecture": arch,
		"config":       settings,
		// With no layer, it would be taken for scratch.
		"rootfs": oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromString("")}},
	})
	return name, "", config, err
}

// shortName is an image's name as users write it. BuildKit has checked it already.
func shortName(name string) string {
	named, _ := reference.ParseNormalizedNamed(name)
	return strings.TrimSuffix(reference.FamiliarString(named), ":latest")
}
