// Package version says which berth this is, from what the Go toolchain recorded.
package version

import "runtime/debug"

// String returns the module's version, which names its tag or its commit.
func String() string {
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" {
		return build.Main.Version
	}
	return "(devel)"
}
