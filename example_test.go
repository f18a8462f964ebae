package tenure_test

import (
	"context"
	"fmt"
	"log"
	"os"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure"
)

func Example() {
	dir, err := os.MkdirTemp("", "tenure")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	ctx := context.Background()
	member, err := tenure.Start(ctx, tenure.Config{DataDir: dir})
	if err != nil {
		log.Fatal(err)
	}
	defer member.Close()

	client := member.Client()
	if _, err := client.Put(ctx, "greeting", "hello"); err != nil {
		log.Fatal(err)
	}
	got, err := client.Get(ctx, "greeting")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(got.Kvs[0].Value))
	// Output: hello
}

// Flags reach every setting of the tenure command. These make the member serve
// other programs too, on a Unix socket.
func ExampleConfig() {
	dir, err := os.MkdirTemp("", "tenure")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	socket := "unix://" + dir + "/socket"

	ctx := context.Background()
	member, err := tenure.Start(ctx, tenure.Config{
		DataDir: dir + "/data",
		Flags:   []string{"--name=alpha", "--listen-client-urls=" + socket},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer member.Close()

	other, err := clientv3.NewFromURL(socket)
	if err != nil {
		log.Fatal(err)
	}
	defer other.Close()
	list, err := other.MemberList(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(list.Members[0].Name)
	// Output: alpha
}

// The member's own client has no special rights. Once authentication is on, the
// program logs in as any other does.
func ExampleMember_ClientConfig() {
	dir, err := os.MkdirTemp("", "tenure")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	ctx := context.Background()
	member, err := tenure.Start(ctx, tenure.Config{DataDir: dir})
	if err != nil {
		log.Fatal(err)
	}
	defer member.Close()

	anonymous := member.Client()
	if _, err := anonymous.UserAdd(ctx, "root", "secret"); err != nil {
		log.Fatal(err)
	}
	if _, err := anonymous.UserGrantRole(ctx, "root", "root"); err != nil {
		log.Fatal(err)
	}
	if _, err := anonymous.AuthEnable(ctx); err != nil {
		log.Fatal(err)
	}

	settings := member.ClientConfig()
	settings.Username = "root"
	settings.Password = "secret"
	root, err := clientv3.New(settings)
	if err != nil {
		log.Fatal(err)
	}
	defer root.Close()

	_, err = anonymous.Put(ctx, "key", "value")
	fmt.Println("anonymous:", err)
	_, err = root.Put(ctx, "key", "value")
	fmt.Println("root:", err)
	// Output:
	// anonymous: etcdserver: user name is empty
	// root: <nil>
}
