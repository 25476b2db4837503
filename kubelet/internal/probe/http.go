package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

const (
	maxRedirects = 10
	maxBody      = 10 << 10
)

func (t Target) checkHTTP(ctx context.Context, action *corev1.HTTPGetAction) error {
	status, body, err := t.get(ctx, action, probeAgent)
	switch {
	case err != nil:
		return err
	case status < http.StatusOK || status >= http.StatusBadRequest:
		// The body stays out of the message, which ends up in the pod's status.
		return fmt.Errorf("HTTP probe failed with statuscode: %d", status)
	case status >= http.StatusMultipleChoices:
		return passWithWarning(fmt.Sprintf("Probe terminated redirects, Response body: %.256s", body))
	}
	return nil
}

func (t Target) get(ctx context.Context, action *corev1.HTTPGetAction, agent string) (status int, body []byte, err error) {
	request, err := t.request(ctx, action, agent)
	if err != nil {
		return 0, nil, err
	}
	client := http.Client{
		Transport: &http.Transport{
			// The transport would let a dial outlive its request.
			DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
				return t.dial(ctx, network, address)
			},
			// Kubernetes does not verify a pod's certificate.
			TLSClientConfig:    &tls.Config{InsecureSkipVerify: true},
			DisableKeepAlives:  true,
			DisableCompression: true,
		},
		CheckRedirect: stayOnHost,
	}
	response, err := client.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(io.LimitReader(response.Body, maxBody))
	return response.StatusCode, body, err
}

func (t Target) request(ctx context.Context, action *corev1.HTTPGetAction, agent string) (*http.Request, error) {
	address, err := t.address(action.Host, action.Port)
	if err != nil {
		return nil, err
	}
	location, err := url.Parse(action.Path)
	if err != nil {
		location = &url.URL{Path: action.Path}
	}
	location.Scheme = strings.ToLower(string(cmp.Or(action.Scheme, corev1.URISchemeHTTP)))
	location.Host, location.Opaque = address, ""
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location.String(), nil)
	if err != nil {
		return nil, err
	}
	header := request.Header
	for _, h := range action.HTTPHeaders {
		header.Add(h.Name, h.Value)
	}
	if header["User-Agent"] == nil {
		header.Set("User-Agent", agent)
	}
	if header["Accept"] == nil {
		header.Set("Accept", "*/*")
	} else if header.Get("Accept") == "" {
		header.Del("Accept")
	}
	request.Host = header.Get("Host")
	return request, nil
}

// stayOnHost takes a redirect to another host as the final reply, which passes.
func stayOnHost(next *http.Request, via []*http.Request) error {
	if next.URL.Hostname() != via[0].URL.Hostname() {
		return http.ErrUseLastResponse
	}
	if len(via) >= maxRedirects {
		return fmt.Errorf("stopped after %d redirects", maxRedirects)
	}
	return nil
}
