package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"github.com/compose-spec/compose-go/v2/cli"
	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"
	"github.com/landlock-lsm/go-landlock/landlock"
	"github.com/sirupsen/logrus"
	"go.yaml.in/yaml/v4"
)

var (
	unknownKey   = regexp.MustCompile(`([\w.-]*) additional properties '([^']+)'`)
	namedService = regexp.MustCompile(`service "([^"]+)"`)
)

type composeRequest struct {
	Files  []string // Each overrides those before it.
	Folder string
	Env    []string
	Within []string // If given, it can read no other folders. The caller checks the rest too.
}

type composeAnswer struct {
	Project json.RawMessage `json:"project"`
	// The `x-` keys of each service, which a project's JSON lacks.
	Extensions map[string]types.Extensions `json:"extensions"`
	Absolute   []string                    `json:"absolute"` // Volumes' sources that are written so.
	Places     places                      `json:"places"`
}

// places has the file and the line of each key, by a path such as "services.web.image".
type places map[string]string

func readCompose(request composeRequest) (composeAnswer, error) {
	logrus.SetOutput(io.Discard)
	answer := composeAnswer{nil, map[string]types.Extensions{}, []string{}, places{}}
	isOpen := false // Whether it should be confined, and is not.
	if len(request.Within) > 0 {
		isOpen = landlock.V1.RestrictPaths(landlock.RODirs(request.Within...)) != nil
	}
	for _, file := range request.Files {
		var top yaml.Node
		if text, err := os.ReadFile(file); err == nil && yaml.Unmarshal(text, &top) == nil {
			answer.Places.add(file, "", &top)
		}
	}
	readsMore := false
	project, err := load(request, cli.WithLoadOptions(func(options *loader.Options) {
		options.Listeners = append(options.Listeners, func(event string, about map[string]any) {
			readsMore = readsMore || event == "include" || about["file"] != nil
		})
	}))
	if isOpen && readsMore {
		return answer, errors.New("a task's include or extends.file needs a kernel with Landlock")
	}
	if err != nil {
		return answer, answer.Places.locate(err)
	}
	written, err := load(request, cli.WithResolvedPaths(false), cli.WithoutEnvironmentResolution)
	if err != nil {
		written = project
	}
	for name, service := range project.Services {
		answer.Extensions[name] = service.Extensions
		for _, volume := range written.Services[name].Volumes {
			if strings.HasPrefix(volume.Source, "/") {
				answer.Absolute = append(answer.Absolute, volume.Source)
			}
		}
	}
	answer.Project, err = project.WithoutUnnecessaryResources().MarshalJSON()
	return answer, err
}

func load(request composeRequest, more ...cli.ProjectOptionsFn) (*types.Project, error) {
	options, err := cli.NewProjectOptions(request.Files, append([]cli.ProjectOptionsFn{
		cli.WithWorkingDirectory(request.Folder),
		cli.WithName("keelvm"),
		cli.WithEnv(request.Env),
		cli.WithEnvFiles(),
		cli.WithDotEnv,
		cli.WithDefaultProfiles(),
	}, more...)...)
	if err != nil {
		return nil, err
	}
	return options.LoadProject(context.Background())
}

func (p places) add(file, path string, node *yaml.Node) {
	for number, child := range node.Content {
		switch {
		case node.Kind == yaml.DocumentNode:
			p.add(file, path, child)
		case node.Kind == yaml.MappingNode && number%2 == 1:
			key := node.Content[number-1]
			inner := strings.TrimPrefix(path+"."+key.Value, ".")
			p[inner] = fmt.Sprintf("%s, line %d", file, key.Line)
			p.add(file, inner, child)
		}
	}
}

// locate puts before an error the place of the longest path that it names.
func (p places) locate(err error) error {
	text := unknownKey.ReplaceAllString(err.Error(), "$1.$2")
	text, best := namedService.ReplaceAllString(text, "services.$1"), ""
	for path := range p {
		if len(path) > len(best) && strings.Contains(text, path) {
			best = path
		}
	}
	if best == "" {
		return err
	}
	reason := strings.Replace(err.Error(), " false schema", " is no key of Compose's", 1)
	if _, rest, ok := strings.Cut(reason, ": "); ok && strings.HasPrefix(reason, "validating ") {
		reason = rest // It has named the file.
	}
	return fmt.Errorf("%s: %s", p[best], reason)
}
