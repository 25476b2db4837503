package manifest

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// What a node holds, as errors say it.
const (
	aMapping = "a mapping"
	aList    = "a list"
	aString  = "a string"
	aNumber  = "a number"
	aBoolean = "a boolean"
	nothing  = "nothing"
)

// describe says what node holds. Errors give this and never the value, which
// may be a secret.
func describe(node *yaml.Node) string {
	if node.Kind == yaml.MappingNode {
		return aMapping
	}
	if node.Kind == yaml.SequenceNode {
		return aList
	}
	switch tag := node.ShortTag(); {
	case tag == "!!null":
		return nothing
	case tag == "!!int" || tag == "!!float":
		return aNumber
	// Kubernetes reads YAML 1.1, where yes, no, on and off are booleans too.
	case tag == "!!bool" || node.Style == 0 && node.Decode(new(bool)) == nil:
		return aBoolean
	}
	return aString
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

func isScalar(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Struct:
		return reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]())
	case reflect.Slice:
		return t.Elem().Kind() == reflect.Uint8
	}
	return t.Kind() != reflect.Map
}

func setScalar(node *yaml.Node, target reflect.Value) error {
	found := describe(node)
	switch target := target.Addr().Interface().(type) {
	case *resource.Quantity:
		return setQuantity(node, target)
	case *runtime.RawExtension:
		return setOpaque(node, target)
	case *intstr.IntOrString:
		if found == aString {
			*target = intstr.FromString(node.Value)
			return nil
		}
		return setInteger(node, reflect.ValueOf(&target.IntVal).Elem())
	case *metav1.Time:
		if found != aString || target.UnmarshalQueryParameter(node.Value) != nil {
			return errors.New("expected a time such as 2025-01-31T12:00:00Z")
		}
		return nil
	case *[]byte:
		data, err := base64.StdEncoding.DecodeString(node.Value)
		if found != aString || err != nil {
			return errors.New("the value is not base64; encode it, or write plain text under a Secret's stringData or a ConfigMap's data")
		}
		*target = data
		return nil
	}
	switch {
	case target.CanInt():
		return setInteger(node, target)
	case target.Kind() == reflect.Bool && found != aBoolean:
		return fmt.Errorf("expected a boolean, found %s; write true or false, with no quotes", found)
	case target.Kind() == reflect.String && found != aString:
		return fmt.Errorf("expected a string, found %s; put the value in quotes", found)
	case target.Kind() == reflect.String && node.ShortTag() == "!!timestamp":
		target.SetString(node.Value)
	case node.Decode(target.Addr().Interface()) != nil:
		return errors.New("the value does not match its YAML tag; remove the tag")
	}
	return nil
}

func setInteger(node *yaml.Node, target reflect.Value) error {
	if found := describe(node); found != aNumber {
		return fmt.Errorf("expected a whole number, found %s; write digits alone, with no quotes or unit", found)
	}
	var number float64
	if node.Decode(&number) != nil || number != math.Trunc(number) {
		return errors.New("expected a whole number, found a fraction")
	}
	if node.ShortTag() == "!!float" && math.Abs(number) >= math.MaxInt64 || node.Decode(target.Addr().Interface()) != nil {
		return fmt.Errorf("the number does not fit in %d bits", target.Type().Bits())
	}
	return nil
}

var (
	// hugeExponent would make arithmetic on a quantity take minutes.
	hugeExponent = regexp.MustCompile(`[eE][-+]?0*[1-9]\d\d`)
	byteSize     = regexp.MustCompile(`^(\d+(?:\.\d+)?) *([KMGTP])I?B?$`)
)

func setQuantity(node *yaml.Node, target *resource.Quantity) error {
	text := strings.TrimSpace(node.Value)
	switch found := describe(node); found {
	case aString:
	case aNumber:
		var whole int64
		var number float64
		if node.ShortTag() == "!!int" && node.Decode(&whole) == nil {
			text = strconv.FormatInt(whole, 10)
		} else if node.Decode(&number) == nil {
			text = strconv.FormatFloat(number, 'f', -1, 64)
		}
	default:
		return fmt.Errorf("expected a quantity such as 10Gi or 500m, found %s", found)
	}
	if len(text) > 64 || hugeExponent.MatchString(text) {
		return errors.New("the quantity is out of range")
	}
	quantity, err := resource.ParseQuantity(text)
	if err == nil {
		*target = quantity
		return nil
	}
	if size := byteSize.FindStringSubmatch(strings.ToUpper(text)); size != nil {
		return fmt.Errorf("%q is not a quantity; did you mean %s%si?", text, size[1], size[2])
	}
	return fmt.Errorf("%q is not a quantity; write one such as 10Gi, 500m or 0.5", text)
}
