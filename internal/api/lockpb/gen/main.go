// Command gen regenerates package lockpb, or the package in the directory that
// it is given. It stands in for protoc, so that Go is the only tool needed, and
// is a module of its own to keep the compiler out of Tenure's dependencies.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"go/format"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/bufbuild/protocompile"
	_ "go.etcd.io/etcd/api/v3/etcdserverpb" // Registers the files that etcd's own import.
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/pluginpb"
)

const lockpbDirectory = ".."

// directory holds the .proto files, and gets the code.
var directory = lockpbDirectory

// privateRegistries makes generated code use the registries in lockpb's
// registry.go, for which protoc-gen-go has no option.
var privateRegistries = strings.NewReplacer(
	"protoimpl.TypeBuilder{\n", "protoimpl.TypeBuilder{\nTypeRegistry: &types,\n",
	"protoimpl.DescBuilder{\n", "protoimpl.DescBuilder{\nFileRegistry: files,\n",
)

func main() {
	if len(os.Args) > 1 {
		directory = os.Args[1]
	}
	sources, _ := fs.Glob(os.DirFS(directory), "*.proto") // The pattern is well formed.
	if len(sources) == 0 {
		log.Fatalf("%s has no .proto files", directory)
	}
	for _, file := range sources {
		request, err := compile(file)
		if err != nil {
			log.Fatal(err)
		}
		for _, plugin := range []string{"protoc-gen-go", "protoc-gen-go-grpc"} {
			if err := generate(plugin, request); err != nil {
				log.Fatalf("%s: %v", plugin, err)
			}
		}
	}
}

// compile returns the encoded request that asks a plugin to generate file.
func compile(file string) ([]byte, error) {
	etcdDir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "go.etcd.io/etcd/api/v3").Output()
	if err != nil {
		return nil, fmt.Errorf("find etcd's API: %w", err)
	}
	resolve := func(path string) (protocompile.SearchResult, error) {
		if known, err := protoregistry.GlobalFiles.FindFileByPath(path); err == nil {
			return protocompile.SearchResult{Desc: known}, nil
		}
		dir := directory
		if rest, ok := strings.CutPrefix(path, "etcd/api/"); ok {
			dir, path = strings.TrimSpace(string(etcdDir)), rest
		}
		source, err := os.ReadFile(filepath.Join(dir, path))
		return protocompile.SearchResult{Source: bytes.NewReader(source)}, err
	}
	compiler := protocompile.Compiler{Resolver: protocompile.ResolverFunc(resolve), SourceInfoMode: protocompile.SourceInfoStandard}
	files, err := compiler.Compile(context.Background(), file)
	if err != nil {
		return nil, err
	}
	request := &pluginpb.CodeGeneratorRequest{FileToGenerate: []string{file}, Parameter: proto.String("paths=source_relative")}
	addFile(request, files[0], map[string]bool{})
	return proto.Marshal(request)
}

// addFile adds f after everything that it imports, as plugins require.
func addFile(request *pluginpb.CodeGeneratorRequest, f protoreflect.FileDescriptor, added map[string]bool) {
	if added[f.Path()] {
		return
	}
	added[f.Path()] = true
	for i := range f.Imports().Len() {
		addFile(request, f.Imports().Get(i).FileDescriptor, added)
	}
	request.ProtoFile = append(request.ProtoFile, protodesc.ToFileDescriptorProto(f))
}

func generate(plugin string, request []byte) error {
	cmd := exec.Command("go", "tool", plugin)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(request), os.Stderr
	output, err := cmd.Output()
	if err != nil {
		return err
	}
	var response pluginpb.CodeGeneratorResponse
	if err := proto.Unmarshal(output, &response); err != nil {
		return err
	}
	if response.Error != nil {
		return errors.New(response.GetError())
	}
	for _, f := range response.File {
		source := []byte(f.GetContent())
		if directory == lockpbDirectory {
			source, err = format.Source([]byte(privateRegistries.Replace(f.GetContent())))
			if err != nil {
				return err
			}
		}
		if err := os.WriteFile(filepath.Join(directory, f.GetName()), source, 0o644); err != nil {
			return err
		}
	}
	return nil
}
