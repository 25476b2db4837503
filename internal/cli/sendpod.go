package cli

import (
	"github.com/spf13/cobra"

	"berth.io/berth/internal/standalone/sendpod"
)

func sendPodFlags(cmd *cobra.Command, tcp *sendpod.TCP) {
	flags := cmd.Flags()
	flags.StringVar(&tcp.Address, "sendpod-listen", "", "also serve SendPod at this `host[:port]`; the port defaults to "+sendpod.Port)
	flags.StringVar(&tcp.CertFile, "sendpod-cert", "", "the server's certificate `file` for --sendpod-listen")
	flags.StringVar(&tcp.KeyFile, "sendpod-key", "", "the `file` of the key of --sendpod-cert")
	flags.StringVar(&tcp.ClientCAFile, "sendpod-client-ca", "", "the `file` of the authorities whose clients may send pods")
	flags.BoolVar(&tcp.Insecure, "sendpod-insecure", false, "serve --sendpod-listen with no TLS: anyone who can connect can run code as root")
}
