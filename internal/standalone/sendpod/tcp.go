package sendpod

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/client-go/util/cert"
)

// Port is the one that existing clients use.
const Port = "20150"

// TCP says whether and how to listen on the network. The zero value does not.
type TCP struct {
	// Address is host:port, or a host alone for Port.
	Address string
	// CertFile, KeyFile and ClientCAFile are in PEM.
	CertFile, KeyFile, ClientCAFile string
	// Insecure waives TLS, and lets anyone who can connect run code as root.
	Insecure bool
}

// Check says what is wrong with the settings, in terms of their flags.
func (t TCP) Check() error {
	_, err := t.credentials()
	return err
}

func (t TCP) hostPort() string {
	if _, _, err := net.SplitHostPort(t.Address); err != nil {
		return net.JoinHostPort(strings.Trim(t.Address, "[]"), Port)
	}
	return t.Address
}

func (t TCP) credentials() (credentials.TransportCredentials, error) {
	switch files := t.CertFile + t.KeyFile + t.ClientCAFile; {
	case t.Address == "" && (files != "" || t.Insecure):
		return nil, errors.New("the other --sendpod flags need --sendpod-listen")
	case t.Insecure && files != "":
		return nil, errors.New("--sendpod-insecure uses no certificate; remove it, or the certificates")
	case t.Address == "" || t.Insecure:
		return insecure.NewCredentials(), nil
	case t.CertFile == "" || t.KeyFile == "" || t.ClientCAFile == "":
		return nil, errors.New("SendPod runs code as root, so --sendpod-listen needs --sendpod-cert, --sendpod-key and --sendpod-client-ca, or else --sendpod-insecure")
	}
	if _, err := t.readFiles(nil); err != nil {
		return nil, err
	}
	return credentials.NewTLS(&tls.Config{GetConfigForClient: t.readFiles}), nil
}

// readFiles runs for each connection, so renewed certificates need no restart.
func (t TCP) readFiles(*tls.ClientHelloInfo) (*tls.Config, error) {
	own, err := tls.LoadX509KeyPair(t.CertFile, t.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("--sendpod-cert and --sendpod-key: %w", err)
	}
	clients, err := cert.NewPool(t.ClientCAFile)
	if err != nil {
		return nil, fmt.Errorf("--sendpod-client-ca: %w", err)
	}
	return &tls.Config{Certificates: []tls.Certificate{own}, ClientCAs: clients, ClientAuth: tls.RequireAndVerifyClientCert}, nil
}
