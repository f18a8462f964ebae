package main

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tenure-db/tenure/internal/tools/ui"
)

type uiCommand struct {
	flags   *diagnosisFlags
	options ui.Options
}

func newUICommand() *cobra.Command {
	u := &uiCommand{}
	cmd := &cobra.Command{
		Use:   "ui",
		Short: "Look at a cluster of Tenure or of etcd in a browser",
		Long: `Serve a page on loopback that shows a cluster of Tenure or of etcd: its members,
doctor's findings, charts, the heaviest clients, leases, locks and keys.

Open the link that this prints. Whoever has the link can read all that you can,
until the command ends.` + inspectionHelp,
		Example: `  tenure ui
  tenure ui --endpoints https://a:2379 --cacert ca.crt --cert root.crt --key root.key --listen 127.0.0.1:8080`,
		Args: cobra.ArbitraryArgs,
		RunE: u.run,
	}
	u.flags = addDiagnosisFlags(cmd, defaultEndpoint)
	cmd.Flags().StringVar(&u.options.Listen, "listen", "127.0.0.1:0", "The loopback address to serve on; port 0 picks a free one")
	return cmd
}

func (u *uiCommand) run(cmd *cobra.Command, args []string) error {
	server, err := u.listen(args)
	if err != nil {
		return couldNotMeasure(err)
	}
	// No browser is started, since other users could read the link in its arguments.
	if u.flags.format == "json" {
		err = json.NewEncoder(cmd.OutOrStdout()).Encode(map[string]string{"link": server.Link()})
	} else {
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "Open this link, and keep it to yourself. Ctrl-C stops serving it.\n\n  %s\n", server.Link())
	}
	if err != nil {
		return err
	}
	return server.Serve(cmd.Context())
}

func (u *uiCommand) listen(args []string) (_ *ui.Server, err error) {
	if len(args) > 0 {
		return nil, fmt.Errorf("unexpected argument %q: name members with --endpoints", args[0])
	}
	if err := u.flags.resolve(); err != nil {
		return nil, err
	}
	u.options.Targets, u.options.Access, err = u.flags.cluster()
	if err != nil {
		return nil, err
	}
	return ui.Listen(u.options)
}
