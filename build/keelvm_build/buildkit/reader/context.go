package main

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
	"github.com/tonistiigi/fsutil"
)

// A buildContext is a folder less what its .dockerignore lists.
type buildContext struct {
	root    *os.Root
	ignored []string
	scratch string
	packed  map[string]string
}

func openContext(request planRequest) (*buildContext, error) {
	ignored, err := ignorefile.ReadAll(strings.NewReader(request.Ignore))
	if err == nil {
		_, err = patternmatcher.New(ignored)
	}
	if err != nil {
		return nil, fmt.Errorf("its .dockerignore: %w", err)
	}
	root, err := os.OpenRoot(request.Context)
	return &buildContext{root, ignored, request.Scratch, map[string]string{}}, err
}

// pack writes those paths as a tar, with what their links lead to inside the folder. It returns the
// file's name, which is a digest that leaves out times and owners.
func (c *buildContext) pack(paths []string) (string, error) {
	key := strings.Join(paths, "\x00")
	if name, ok := c.packed[key]; ok {
		return name, nil
	}
	files, err := fsutil.NewFS(c.root.Name())
	if err != nil {
		return "", err
	}
	files, err = fsutil.NewFilterFS(files, &fsutil.FilterOpt{ExcludePatterns: c.ignored})
	if err != nil {
		return "", err
	}
	if slices.ContainsFunc(paths, func(p string) bool { return strings.HasPrefix(p, "/!") }) {
		paths = nil // The filter would take that name for an exception.
	}
	if files, err = fsutil.NewFilterFS(files, &fsutil.FilterOpt{FollowPaths: paths}); err != nil {
		return "", err
	}
	out, err := os.CreateTemp(c.scratch, "")
	if err != nil {
		return "", err
	}
	defer out.Close()
	buffer, hash := bufio.NewWriterSize(out, 1<<20), sha256.New()
	archive := tar.NewWriter(buffer)
	err = files.Walk(context.Background(), "", func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return c.add(path, archive, hash)
	})
	for _, finish := range []func() error{archive.Close, buffer.Flush} {
		if err == nil {
			err = finish()
		}
	}
	if err != nil {
		return "", fmt.Errorf("its context cannot be read: %w", err)
	}
	c.packed[key] = fmt.Sprintf("%x", hash.Sum(nil))
	return c.packed[key], os.Rename(out.Name(), filepath.Join(c.scratch, c.packed[key]))
}

func (c *buildContext) add(path string, archive *tar.Writer, hash io.Writer) error {
	info, err := c.root.Lstat(path)
	if err != nil || info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
		return err
	}
	link, _ := c.root.Readlink(path)
	header, err := tar.FileInfoHeader(info, link)
	if err != nil {
		return err
	}
	header.Name, header.Uid, header.Gid, header.Uname, header.Gname = path, 0, 0, "", ""
	fmt.Fprintf(hash, "%q %d %q %d\n", path, info.Mode(), link, header.Size)
	if err := archive.WriteHeader(header); err != nil || !info.Mode().IsRegular() {
		return err
	}
	file, err := c.root.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.CopyN(io.MultiWriter(archive, hash), file, header.Size)
	return err
}
