// Package logonce keeps a failure that lasts from being logged at every retry.
package logonce

// Filter remembers the last outcome of one task. The zero value is ready.
type Filter struct{ last string }

// Fresh reports whether err is a failure that differs from the last outcome.
func (f *Filter) Fresh(err error) bool {
	last := f.last
	if f.last = ""; err != nil {
		f.last = err.Error()
	}
	return err != nil && f.last != last
}
