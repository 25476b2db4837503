package podspec

import (
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// classedTypes returns every struct that implemented fields lead to.
func classedTypes() map[reflect.Type]classes {
	found := map[reflect.Type]classes{}
	var visit func(reflect.Type)
	visit = func(t reflect.Type) {
		for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
			t = t.Elem()
		}
		if !isCoreStruct(t) {
			return
		}
		found[t] = classify(t)
		for f := range t.Fields() {
			if name := jsonName(f); name == "" || lists(found[t].implemented, name) {
				visit(f.Type)
			}
		}
	}
	visit(reflect.TypeFor[corev1.PodSpec]())
	return found
}

func TestEveryPodFieldHasExactlyOneClass(t *testing.T) {
	for typ, class := range classedTypes() {
		var fields []string
		for f := range typ.Fields() {
			if name := jsonName(f); name != "" {
				fields = append(fields, name)
			}
		}
		classed := slices.AppendSeq(strings.Fields(class.implemented+" "+class.ignored), maps.Keys(class.refused))
		slices.Sort(fields)
		slices.Sort(classed)
		if !slices.Equal(fields, classed) {
			t.Errorf("%s has the fields\n%v\nand classes.go lists\n%v\nClass each as implemented, ignored or refused.", typ, fields, classed)
		}
	}
}

func TestNoSecurityFieldIsIgnored(t *testing.T) {
	security := regexp.MustCompile("SecurityContext|SELinux|Capabilities|Profile")
	for typ, class := range classedTypes() {
		if security.MatchString(typ.Name()) && class.ignored != "" {
			t.Errorf("%s ignores %s", typ, class.ignored)
		}
	}
}

func TestEveryRefusedFieldIsRefusedByNameWithAFix(t *testing.T) {
	for typ, class := range classedTypes() {
		for f := range typ.Fields() {
			rule, refused := class.refused[jsonName(f)]
			if !refused {
				continue
			}
			value := reflect.New(typ).Elem()
			fill(value.FieldByIndex(f.Index))
			if rule.except == "true" {
				value.FieldByIndex(f.Index).Elem().SetBool(false)
			}
			errs := refusedFields(value, nil, classify)
			if len(errs) != 1 || errs[0].Field != jsonName(f) || !strings.Contains(rule.advice, "; ") {
				t.Errorf("%s.%s: got %v, want one refusal with a reason and a fix", typ, f.Name, errs)
			}
		}
	}
}

// fill gives v a value that is not its zero.
func fill(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem())
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(reflect.Zero(v.Type().Key()), reflect.Zero(v.Type().Elem()))
	case reflect.Struct:
		for _, inner := range v.Fields() {
			if inner.CanSet() {
				fill(inner)
			}
		}
	case reflect.String:
		v.SetString("other")
	case reflect.Bool:
		v.SetBool(true)
	}
}

func TestTheManualNamesEveryIgnoredAndRefusedField(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/reference/manifests.md")
	if err != nil {
		t.Fatal(err)
	}
	for typ, class := range classedTypes() {
		for _, name := range slices.AppendSeq(strings.Fields(class.ignored), maps.Keys(class.refused)) {
			if !strings.Contains(string(manual), name+"`") {
				t.Errorf("docs/reference/manifests.md does not name %s of %s", name, typ)
			}
		}
	}
}
