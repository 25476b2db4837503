// Package soak runs real berth nodes, alone and in a cluster, through seeded
// faults while pods come and go at all three doors. Its tests are all there is to it.
package soak
