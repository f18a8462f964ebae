package lockpb

import (
	"errors"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// The generated code registers with these two in place of protobuf's global
// registries, which panic at a name that is taken. etcd's server takes the same
// names, and a program may link both.
var (
	types protoregistry.Types
	files = importsOnly{protoregistry.GlobalFiles}
)

// importsOnly finds the files that ours import, and registers none.
type importsOnly struct{ *protoregistry.Files }

func (importsOnly) RegisterFile(protoreflect.FileDescriptor) error { return nil }

// FindMessage returns the type of a message of this package, or else of one in
// the global registry.
func FindMessage(name protoreflect.FullName) (protoreflect.MessageType, error) {
	message, err := types.FindMessageByName(name)
	if errors.Is(err, protoregistry.NotFound) {
		return protoregistry.GlobalTypes.FindMessageByName(name)
	}
	return message, err
}
