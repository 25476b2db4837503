// Package version says which berth this is.
package version

import (
	"runtime"
	"runtime/debug"
)

// release is set by the linker, in what make installs or packages.
var release string

// String returns the release, or else the module's version, which names its tag or its commit.
func String() string {
	if release != "" {
		return release
	}
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" {
		return build.Main.Version
	}
	return "(devel)"
}

// Build is what berth version prints.
type Build struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

// Current describes this program.
func Current() Build {
	return Build{String(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
}
