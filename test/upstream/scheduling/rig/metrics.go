package rig

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"berth.io/berth/internal/testbed"
)

// get reads from one of the rig's programs, which sign their own certificates.
func get(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", url, response.Status)
	}
	return io.ReadAll(response.Body)
}

func (r *Rig) awaitServing(url string) {
	r.t.Helper()
	testbed.Eventually(r.t, func() error { return Err(get(r.t.Context(), url)) })
}

// Metrics is a program's metrics at one moment, in Prometheus' text format.
type Metrics string

func (r *Rig) scrape(address string) Metrics {
	r.t.Helper()
	text, err := get(r.t.Context(), address+"/metrics")
	r.Must(err)
	return Metrics(text)
}

// Sum adds up the series of that name which have all the labels, each written as key="value".
func (m Metrics) Sum(name string, labels ...string) (sum float64) {
	for line := range strings.Lines(string(m)) {
		lacks := func(label string) bool { return !strings.Contains(line, label) }
		if (strings.HasPrefix(line, name+"{") || strings.HasPrefix(line, name+" ")) && !slices.ContainsFunc(labels, lacks) {
			value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			sum += value
		}
	}
	return sum
}
